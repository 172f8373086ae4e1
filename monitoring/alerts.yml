# Prometheus alert rules for Landlord. docs/monitoring.md describes the metrics.
groups:
  - name: landlord
    rules:
      - alert: LandlordDown
        expr: up{job="landlord"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The pooler {{ $labels.instance }} does not answer."

      - alert: LandlordDatabaseUnreachable
        expr: landlord_database_up == 0 and landlord_database_paused == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot connect to the database {{ $labels.database }}."

      - alert: LandlordLeftPaused
        expr: landlord_database_paused == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The database {{ $labels.database }} is still paused. Run RESUME."

      - alert: LandlordNoisyNeighbour
        # The pooler's own verdict, as on the status page: others wait for servers that it holds beyond its share.
        expr: avg_over_time(landlord_tenant_noisy[5m]) > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Others wait for servers of {{ $labels.database }} that {{ $labels.tenant }} holds. See SHOW STATEMENTS {{ $labels.tenant }}."

      - alert: LandlordLongWaits
        expr: histogram_quantile(0.99, rate(landlord_wait_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One in 100 transactions on {{ $labels.database }} waits over a second for a server. See SHOW TENANTS."

      - alert: LandlordTenantRefused
        expr: rate(landlord_tenant_refusals_total[5m]) > 1
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.tenant }} keeps running into the limits of its tier."

      - alert: LandlordNearClientLimit
        expr: landlord_clients / landlord_max_clients >= 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of max_clients."

      - alert: LandlordTableExposed
        expr: max by (database) (landlord_exposures{status="refused"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Statements are refused on tables of {{ $labels.database }} that would show other tenants' rows: see SHOW EXPOSURES."

      - alert: LandlordReloadFailed
        expr: landlord_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its configuration file, and would not start with it."

      - alert: LandlordCatalogUnreachable
        expr: landlord_catalog_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read the catalog, and serves the tenants that it last knew."

      - alert: LandlordRedisUnreachable
        expr: landlord_redis_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis, and has fallen back to its local share of each limit."
