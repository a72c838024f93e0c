import: [tags.flow.yaml]
collections:
  # The same rows as `bank/payment-tags`, from a module.
  bank/tags-in-typescript:
    key: [/payment_id, /tag]
    schema:
      type: object
      required: [payment_id, tag]
      properties:
        payment_id: { type: string, format: uuid }
        tag: { type: string }
    derive:
      using: { typescript: { module: tags.ts } }
      transforms:
        - { name: eachTag, source: bank/payments, shuffle: any }

tests:
  bank/tests/a-removed-tag-goes:
    - ingest:
        collection: bank/payments
        documents:
          - { _meta: { op: c }, payment_id: &id cccccccc-0000-4000-8000-000000000001, tags: [food, work] }
          - { _meta: { op: u }, payment_id: *id, tags: [work] }
    - verify:
        collection: bank/tags-in-typescript
        documents:
          - { payment_id: *id, tag: work }
