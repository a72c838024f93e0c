import: [sources.flow.yaml]
collections:
  # A sliding window: each payment, with its account's payments of the 24 hours up to it.
  bank/velocity:
    key: [/payment_id]
    schema:
      type: object
      required: [payment_id]
      properties:
        payment_id: { type: string, format: uuid }
        day_payments: { type: integer }
        day_cents: { type: integer }
        flagged: { type: boolean }
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE last_day (payment_id TEXT PRIMARY KEY NOT NULL, account_id TEXT, cents INTEGER);
              CREATE INDEX last_day_by_account ON last_day (account_id);
      transforms:
        - name: enter
          source: bank/payments
          shuffle: { key: [/account_id] }
          lambda: |
            INSERT OR REPLACE INTO last_day VALUES ($payment_id, $account_id, CAST(round($amount * 100) AS INTEGER));
            SELECT json_object(
              'payment_id', $payment_id,
              'day_payments', count(*),
              'day_cents', coalesce(sum(cents), 0),
              'flagged', json(iif(count(*) > 20, 'true', 'false'))
            )
            FROM last_day WHERE account_id = $account_id;

        - name: leave
          source: bank/payments
          shuffle: { key: [/account_id] }
          readDelay: 24h
          lambda: DELETE FROM last_day WHERE payment_id = $payment_id;
