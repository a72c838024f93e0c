import: [capture.flow.yaml, categories.flow.yaml]
materializations:
  bank/clickhouse:
    endpoint:
      connector:
        image: ghcr.io/estuary/materialize-clickhouse:v1
        config:
          address: localhost:9000
          database: flow
          credentials: { auth_type: user_password, username: default, password: "${CLICKHOUSE_PASSWORD}" }
    bindings:
      - { source: bank/approved, resource: { table: approved } }
      - { source: bank/account-totals, resource: { table: account_totals } }
      - { source: bank/payment-tags, resource: { table: payment_tags } }
      - { source: bank/account-averages, resource: { table: account_averages } }
      - { source: bank/payment-details, resource: { table: payment_details } }
      - { source: bank/velocity, resource: { table: velocity } }
      - { source: bank/merchant-categories, resource: { table: merchant_categories } }
