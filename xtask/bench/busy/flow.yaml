# What `cargo xtask bench --busy` runs. Every sale is of one shop, so each operator has one busy key.
collections:
  shop/sales:
    key: [/id]
    schema:
      type: object
      required: [id]
      reduce: { strategy: merge }
      properties:
        _meta: { type: object, properties: { op: { enum: [c, u, d] } } }
        id: { type: integer }
        shop: { type: string }
        buyer: { type: integer }
        cents: { type: integer }
        remark: { type: string }
        soldAt: { type: string, format: date-time }

  shop/last-day:
    key: [/id]
    schema: &perSale { type: object, required: [id], properties: { id: { type: integer } } }
    derive:
      using: &sales
        sqlite: { migrations: ["CREATE TABLE sales (id INTEGER PRIMARY KEY, shop TEXT, buyer INTEGER, cents INTEGER);"] }
      transforms:
        - &sale
          name: sale
          source: shop/sales
          shuffle: { key: [/shop] }
          lambda: |
            INSERT INTO sales VALUES ($id, $shop, $buyer, $cents);
            SELECT $id, sum(cents) AS cents, max(cents) AS largest, count(DISTINCT buyer) AS buyers
            FROM sales WHERE shop = $shop;
        - <<: *sale
          name: forget
          readDelay: 24h
          lambda: DELETE FROM sales WHERE id = $id;

  shop/totals:
    key: [/shop]
    schema: { type: object, required: [shop], properties: { shop: { type: string } } }
    derive:
      using: *sales
      transforms:
        - <<: *sale
          lambda: |
            INSERT INTO sales VALUES ($id, $shop, $buyer, $cents);
            SELECT shop, sum(cents) AS cents, count(DISTINCT buyer) AS buyers FROM sales WHERE shop = $shop GROUP BY shop;

  shop/rises:
    key: [/id]
    schema: *perSale
    derive:
      using: &latest
        sqlite: { migrations: ["CREATE TABLE latest (shop TEXT NOT NULL PRIMARY KEY, cents INTEGER);"] }
      transforms:
        - <<: *sale
          lambda: |
            SELECT $id, $cents - (SELECT cents FROM latest WHERE shop = $shop) AS rise;
            REPLACE INTO latest VALUES ($shop, $cents);

  shop/profiles:
    key: [/shop]
    schema:
      type: object
      required: [shop]
      reduce: { strategy: merge }
      properties:
        shop: { type: string }
        takings:
          type: object
          reduce: { strategy: merge }
          properties: { cents: { type: integer, reduce: { strategy: sum } } }
        largest: { type: object, reduce: { strategy: maximize, key: [/cents] } }
    derive:
      using: { sqlite: {} }
      transforms:
        - <<: *sale
          lambda: |
            SELECT $shop, json_object('cents', $cents) AS takings, json_object('id', $id, 'cents', $cents) AS largest;

  # `changes()` keeps this one on the SQLite operator.
  shop/records:
    key: [/id]
    schema: *perSale
    derive:
      using: *latest
      transforms:
        - <<: *sale
          lambda: |
            INSERT INTO latest VALUES ($shop, $cents) ON CONFLICT DO UPDATE SET cents = $cents WHERE $cents > cents;
            SELECT $id, changes() AS isRecord;
