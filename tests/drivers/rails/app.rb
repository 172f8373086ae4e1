# ActiveRecord: threads, savepoints, the query cache and COPY for two tenants from one pool.
require_relative "config/environment"

def expect(expected, found)
  raise "expected #{expected.inspect}, found #{found.inspect}" unless expected == found
end

def expect_refusal
  yield
  raise "it was not refused"
rescue ActiveRecord::StatementInvalid, PG::Error => error
  raise unless [error, error.cause].any?(PG::InsufficientPrivilege)
end

def request(tenant)
  Invoice.as_tenant(tenant) do
    expect tenant, Invoice.create!(total: tenant).reload.tenant_id
    expect_refusal { Invoice.transaction(requires_new: true) { Invoice.create!(tenant_id: 3, total: 0) } }
    expect [tenant], Invoice.distinct.pluck(:tenant_id)
  end
end

def copy(tenant, columns, lines)
  Invoice.as_tenant(tenant) do
    raw = Invoice.connection.raw_connection
    raw.copy_data("COPY invoices (#{columns}) FROM STDIN") { lines.each { |line| raw.put_copy_data(line) } }
  end
end

pool = Invoice.connection_pool
Array.new(5) { Thread.new { pool.with_connection { [1, 2, 1, 2].each { |tenant| request(tenant) } } } }.each(&:join)

[1, 2].each { |tenant| copy(tenant, "total", ["#{tenant}\n"] * 100) }
expect_refusal { copy(1, "tenant_id, total", ["1\t0\n", "2\t0\n"]) }

Invoice.cache do
  [1, 2].each { |tenant| expect 110 * tenant, Invoice.as_tenant(tenant) { Invoice.sum(:total) } }
  expect_refusal { Invoice.sum(:total) }
end
expect_refusal { request(3) }
