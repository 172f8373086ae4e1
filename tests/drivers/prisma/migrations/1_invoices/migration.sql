CREATE TABLE "invoices" (
    "id" SERIAL NOT NULL,
    "tenant_id" INTEGER NOT NULL,
    "total" INTEGER NOT NULL,
    CONSTRAINT "invoices_pkey" PRIMARY KEY ("id")
);
CREATE INDEX "invoices_tenant_id_idx" ON "invoices"("tenant_id");
SELECT landlord.protect('invoices', 'tenant_id');
