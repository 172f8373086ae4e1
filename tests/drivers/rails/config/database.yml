# The rest comes from DATABASE_URL.
development:
  adapter: postgresql
  checkout_timeout: 60
