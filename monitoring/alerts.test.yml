# Run with: promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a tenant alerts when it is noisy for most of the time, and not for a short surge
    interval: 1m
    input_series:
      - { series: 'landlord_tenant_noisy{database="app",tenant="acme"}', values: 1x15 0 1x3 }
      - { series: 'landlord_tenant_noisy{database="app",tenant="globex"}', values: 0x15 1 1 0x2 }
    alert_rule_test:
      - eval_time: 20m
        alertname: LandlordNoisyNeighbour
        exp_alerts:
          - exp_labels: { severity: warning, database: app, tenant: acme }
            exp_annotations: { summary: Others wait for servers of app that acme holds. See SHOW STATEMENTS acme. }

  - name: a database may be down while it is paused
    interval: 1m
    input_series:
      - { series: 'landlord_database_up{instance="a",database="app"}', values: 0x10 }
      - { series: 'landlord_database_paused{instance="a",database="app"}', values: 1x3 0x6 }
    alert_rule_test:
      - { eval_time: 3m, alertname: LandlordDatabaseUnreachable, exp_alerts: [] }
      - eval_time: 8m
        alertname: LandlordDatabaseUnreachable
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, database: app }
            exp_annotations: { summary: a cannot connect to the database app. }

  - name: an exposure alerts once for all poolers, unless it is allowed or soon mended
    interval: 30s
    input_series:
      - { series: 'landlord_exposures{instance="a",database="app",status="refused"}', values: 0 2x10 }
      - { series: 'landlord_exposures{instance="b",database="app",status="refused"}', values: 0 2x10 }
      - { series: 'landlord_exposures{instance="a",database="filtered",status="allowed"}', values: 5x11 }
      - { series: 'landlord_exposures{instance="a",database="migrating",status="refused"}', values: 0x5 1 0x4 }
    alert_rule_test:
      - eval_time: 3m
        alertname: LandlordTableExposed
        exp_alerts:
          - exp_labels: { severity: critical, database: app }
            exp_annotations:
              summary: "Statements are refused on tables of app that would show other tenants' rows: see SHOW EXPOSURES."
