class CreateInvoices < ActiveRecord::Migration[6.1]
  def change
    create_table :invoices do |t|
      t.integer :tenant_id, null: false
      t.integer :total, null: false
    end
    up_only { execute "SELECT landlord.protect('invoices', 'tenant_id')" }
  end
end
