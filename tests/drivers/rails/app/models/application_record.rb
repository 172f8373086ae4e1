class ApplicationRecord < ActiveRecord::Base
  self.abstract_class = true

  def self.as_tenant(id)
    transaction do
      connection.execute("SET LOCAL app.tenant_id = #{connection.quote(id.to_s)}")
      connection.clear_query_cache
      yield
    ensure
      connection.clear_query_cache
    end
  end
end
