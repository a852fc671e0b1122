-- PostgreSQL's image runs this once, when it makes its data folder.
\getenv owner_password OWNER_PASSWORD
\getenv worker_password WORKER_PASSWORD
CREATE ROLE shop_owner LOGIN PASSWORD :'owner_password';
CREATE ROLE shop LOGIN PASSWORD :'worker_password';
CREATE DATABASE shop OWNER shop_owner ENCODING 'UTF8' TEMPLATE template0;
