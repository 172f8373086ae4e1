SELECT conrelid, confrelid, conkey, confkey, confupdtype, confdeltype FROM pg_constraint WHERE contype = 'f'
