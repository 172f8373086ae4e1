class IndexInvoices < ActiveRecord::Migration[6.1]
  disable_ddl_transaction!

  def change
    add_index :invoices, :tenant_id, algorithm: :concurrently
  end
end
