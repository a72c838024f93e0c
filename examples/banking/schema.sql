CREATE TABLE customers (customer_id uuid PRIMARY KEY, name text NOT NULL, email text NOT NULL, city text NOT NULL);
CREATE TABLE accounts (account_id uuid PRIMARY KEY, customer_id uuid NOT NULL, product text NOT NULL, balance numeric NOT NULL);
CREATE TABLE merchants (merchant_id uuid PRIMARY KEY, name text NOT NULL, trade text NOT NULL, city text);
CREATE TABLE payments (
    payment_id uuid PRIMARY KEY,
    account_id uuid NOT NULL,
    merchant_id uuid NOT NULL,
    amount numeric NOT NULL,
    status text NOT NULL,
    reference text NOT NULL,
    paid_at timestamptz NOT NULL,
    tags text[] NOT NULL
);
