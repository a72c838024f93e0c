import: [../sources.flow.yaml]
collections:
  # A loader is read as a whole.
  t/lookup:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT);
      transforms:
        - name: owners
          source: t/owners
          shuffle: any
          lambda: |
            INSERT OR REPLACE INTO owners VALUES ($id, $name);
        - name: items
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, (SELECT name FROM owners WHERE id = $owner) AS name;

  # With history, an item keeps the name that it met.
  t/versioned:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT);
      transforms:
        - name: owners
          source: t/owners
          shuffle: any
          lambda: |
            INSERT OR REPLACE INTO owners VALUES ($id, $name);
        - name: items
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, name FROM owners WHERE id = $owner;

  # Both sides run the same query, so they are one join.
  t/symmetric:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT);
              CREATE TABLE items (id INTEGER PRIMARY KEY, owner INTEGER, n);
      transforms:
        - name: owners
          source: t/owners
          shuffle: any
          lambda: |
            INSERT OR REPLACE INTO owners VALUES ($id, $name);
            SELECT i.id, o.name, i.n FROM items AS i JOIN owners AS o ON o.id = i.owner WHERE o.id = $id;
        - name: items
          source: t/items
          shuffle: any
          lambda: |
            INSERT OR REPLACE INTO items VALUES ($id, $owner, $n);
            SELECT i.id, o.name, i.n FROM items AS i JOIN owners AS o ON o.id = i.owner WHERE i.id = $id;
