import: [sources.flow.yaml]
collections:
  # An array, flattened. A tag that is removed takes its row with it.
  bank/payment-tags:
    key: [/payment_id, /tag]
    schema:
      type: object
      required: [payment_id, tag]
      properties:
        payment_id: { type: string, format: uuid }
        tag: { type: string }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: eachTag
          source: bank/payments
          shuffle: any
          lambda: |
            SELECT json_insert(json_remove($flow_document, '$.tags'), '$.tag', tag.value)
            FROM json_each($tags) AS tag;
