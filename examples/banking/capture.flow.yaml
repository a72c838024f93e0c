import: [flow.yaml]
captures:
  bank/postgres:
    endpoint:
      connector:
        image: ghcr.io/estuary/source-postgres:v3
        config:
          address: localhost:5432
          user: postgres
          credentials: { auth_type: UserPassword, password: "${PGPASSWORD}" }
    bindings:
      - { resource: { namespace: public, stream: customers }, target: bank/customers }
      - { resource: { namespace: public, stream: accounts }, target: bank/accounts }
      - { resource: { namespace: public, stream: merchants }, target: bank/merchants }
      - { resource: { namespace: public, stream: payments }, target: bank/payments }
