# What `src/restarts.rs` adds to a catalog, so that the sources' rows change their layout.
import: [sources.flow.yaml]
collections:
  a/added:
    key: [/id]
    schema: { type: object, required: [id], properties: { id: { type: integer } } }
    derive:
      using: { sqlite: {} }
      transforms:
        - { name: items, source: t/items, shuffle: any, lambda: "SELECT $id, $flag, $extra, $flow_document AS item;" }
        - { name: owners, source: t/owners, shuffle: any, lambda: "SELECT $id, $region, $flow_document AS owner;" }
