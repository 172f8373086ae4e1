SELECT landlord.protect('invoices', 'tenant_id');
