import: [sources.flow.yaml]
collections:
  # What SQL cannot do: a merchant's category, from an embedding of its name.
  bank/merchant-categories:
    key: [/merchant_id]
    schema:
      type: object
      required: [merchant_id, name, category, confidence]
      properties:
        merchant_id: { type: string, format: uuid }
        name: { type: string }
        category: { enum: [entertainment, gas, grocery, online, restaurant, retail, travel] }
        confidence: { type: number, minimum: 0, maximum: 1 }
    derive:
      using:
        python:
          module: categories.py
          dependencies:
            huggingface-hub: ">=0.25"
            numpy: ">=1.26"
            onnxruntime: ">=1.18"
            tokenizers: ">=1.0,<2"
      transforms:
        - { name: fromMerchants, source: bank/merchants, shuffle: any }

tests:
  bank/tests/categories-follow-merchants:
    - ingest:
        collection: bank/merchants
        documents:
          - { _meta: { op: c }, merchant_id: &m1 bbbbbbbb-0000-4000-8000-000000000001, name: Whole Foods Market }
          - { _meta: { op: c }, merchant_id: &m2 bbbbbbbb-0000-4000-8000-000000000002, name: Delta Air Lines }
          - { _meta: { op: c }, merchant_id: &m3 bbbbbbbb-0000-4000-8000-000000000003, name: Olive Garden }
          - { _meta: { op: c }, merchant_id: &m4 bbbbbbbb-0000-4000-8000-000000000004, name: Shell Gas Station }
          - { _meta: { op: c }, merchant_id: &m5 bbbbbbbb-0000-4000-8000-000000000005, name: AMC Theatres }
    - verify:
        collection: bank/merchant-categories
        documents:
          - { merchant_id: *m1, category: grocery }
          - { merchant_id: *m2, category: travel }
          - { merchant_id: *m3, category: restaurant }
          - { merchant_id: *m4, category: gas }
          - { merchant_id: *m5, category: entertainment }
    - ingest:
        description: One merchant is renamed, and one is deleted.
        collection: bank/merchants
        documents:
          - { _meta: { op: u }, merchant_id: *m1, name: Harbour View Hotel }
          - { _meta: { op: d }, merchant_id: *m4 }
    - verify:
        collection: bank/merchant-categories
        documents:
          - { merchant_id: *m1, category: travel }
          - { merchant_id: *m2, category: travel }
          - { merchant_id: *m3, category: restaurant }
          - { merchant_id: *m5, category: entertainment }
