# pgbench's tables, a copy of the largest, and two totals. `probes` is for timing.
captures:
  pgbench/capture:
    endpoint:
      connector:
        image: ghcr.io/estuary/source-postgres:v3
        config: { address: "localhost:5432", user: postgres }
    bindings:
      - { resource: { stream: pgbench_accounts }, target: pgbench/accounts }
      - { resource: { stream: pgbench_branches }, target: pgbench/branches }
      - { resource: { stream: pgbench_tellers }, target: pgbench/tellers }
      - { resource: { stream: pgbench_history }, target: pgbench/history }
      - { resource: { stream: probes }, target: pgbench/probes }

collections:
  pgbench/accounts:
    key: [/aid]
    schema: &row
      type: object
      reduce: { strategy: merge }
      properties:
        _meta:
          properties:
            op: { enum: [c, d, u] }
            source: { properties: { loc: { items: { type: integer } } } }
        aid: { type: integer }
        bid: { type: integer }
        tid: { type: integer }
        abalance: { type: integer }
        delta: { type: integer }
  pgbench/branches: { key: [/bid], schema: *row }
  pgbench/tellers: { key: [/tid], schema: *row }
  pgbench/probes: { key: [/aid], schema: *row }
  pgbench/history: { key: [/_meta/source/loc/0, /_meta/source/loc/1, /_meta/source/loc/2], schema: *row }

  pgbench/balances:
    key: [/id]
    schema: &total
      type: object
      reduce: { strategy: merge }
      properties: { id: { type: integer }, total: { type: integer, reduce: { strategy: sum } } }
    derive:
      using: { sqlite: {} }
      transforms:
        - { name: add, source: pgbench/accounts, shuffle: any, lambda: "SELECT $bid AS id, $abalance AS total;" }
  pgbench/turnover:
    key: [/id]
    schema: *total
    derive:
      using: { sqlite: {} }
      transforms:
        - { name: add, source: pgbench/history, shuffle: any, lambda: "SELECT $tid AS id, abs($delta) AS total;" }
