-- Workers start together, and only one may create the tables.
SELECT pg_advisory_xact_lock(1);

CREATE TABLE IF NOT EXISTS accounts AS
    SELECT id::bigint, 1000::bigint AS balance FROM generate_series(1, 10) AS id;

CREATE TABLE IF NOT EXISTS products AS
    SELECT id::bigint, 'product ' || id AS name, id::bigint * 10 AS price FROM generate_series(1, 200) AS id;

CREATE TABLE IF NOT EXISTS orders AS
    SELECT 1::bigint AS account, id AS product FROM products;
