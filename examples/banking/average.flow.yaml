import: [approved.flow.yaml]
collections:
  # A running average, kept in a table. Only each account's last one is seen, so flowc keeps a sum
  # and a count, and takes a payment out of both when it changes.
  bank/account-averages:
    key: [/account_id]
    schema:
      type: object
      required: [account_id]
      properties:
        account_id: { type: string, format: uuid }
        payments: { type: integer }
        average_cents: { type: number }
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE spending (account_id TEXT PRIMARY KEY NOT NULL, payments INTEGER NOT NULL, cents INTEGER NOT NULL);
      transforms:
        - name: addPayment
          source: bank/approved
          shuffle: { key: [/account_id] }
          lambda: |
            INSERT INTO spending VALUES ($account_id, 1, CAST(round($amount * 100) AS INTEGER))
            ON CONFLICT DO UPDATE SET payments = payments + 1, cents = cents + excluded.cents
            RETURNING account_id, payments, 1.0 * cents / payments AS average_cents;
