module DumpProtectedTables
  def tables(stream)
    super
    @connection.select_values(<<~SQL).each { |call| stream.puts "  execute #{call.inspect}" }
      SELECT DISTINCT format('SELECT landlord.protect(%L, %L)', polrelid::regclass, attname)
      FROM pg_policy p
      JOIN pg_depend ON classid = p.tableoid AND objid = p.oid AND refobjid = polrelid
      JOIN pg_attribute ON attrelid = polrelid AND attnum = refobjsubid
      WHERE polname = 'landlord_tenant' ORDER BY 1
    SQL
  end
end
ActiveSupport.on_load(:active_record) { ActiveRecord::SchemaDumper.prepend(DumpProtectedTables) }
