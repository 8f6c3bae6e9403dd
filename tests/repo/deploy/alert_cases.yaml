# For `promtool test rules`. Each case lists every alert that fires, so the others are seen to stay quiet.
rule_files:
  - ../../../deploy/monitoring/alerts.yaml
tests:
  - name: a healthy pool, with passing trouble
    interval: 1m
    input_series:
      - { series: 'hpc_broker_ready{instance="a"}', values: 1x20 }
      - { series: 'hpc_broker_site_up{cluster="c", site="c"}', values: 1x15 0x4 }
      - { series: 'hpc_broker_queue_depth{queue="submit"}', values: 0x15 9000x4 }
      - { series: 'hpc_broker_jobs_in_doubt{cluster="c"}', values: 0x15 3x4 }
      - { series: hpc_broker_outbox_age_seconds, values: 2x20 }
      - { series: hpc_broker_dead_letters, values: 0x20 }
      - { series: 'hpc_broker_jobs_ended_total{cluster="c", state="lost"}', values: 0x20 }
      - { series: 'hpc_broker_jobs_ended_total{cluster="c", state="failed"}', values: 0+5x20 }
      - { series: 'hpc_broker_unreadable_rows_total{site="c", query="poll"}', values: 0 7x19 }
      - { series: hpc_broker_restores_total, values: 0x20 }
      - { series: hpc_broker_jobs_restored, values: 0x17 5x2 }
      - { series: hpc_broker_jobs_unfollowed, values: 0x20 }
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: a site that needs a login is not also called down
    interval: 1m
    input_series:
      - { series: 'hpc_broker_ready{instance="a"}', values: 1x20 }
      - { series: 'hpc_broker_site_up{cluster="c", site="c"}', values: 0x20 }
      - { series: 'hpc_broker_site_login_needed{cluster="c", site="c"}', values: 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="HpcBrokerLoginNeeded"}', value: 1 }

  - name: every worker is gone
    interval: 1m
    input_series:
      - { series: 'hpc_broker_ready{instance="a"}', values: 1x10 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="HpcBrokerNoWorkerReady"}', value: 1 }

  - name: an outage is one alert, not one for each worker
    interval: 1m
    input_series:
      - { series: 'hpc_broker_ready{instance="a"}', values: 0x20 }
      - { series: 'hpc_broker_ready{instance="b"}', values: 0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="HpcBrokerNoWorkerReady"}', value: 1 }

  - name: lasting trouble of every other kind, as two workers report it
    interval: 1m
    input_series:
      - { series: 'hpc_broker_ready{instance="a"}', values: 1x20 }
      - { series: 'hpc_broker_ready{instance="b"}', values: 0x20 }
      - { series: 'hpc_broker_site_up{instance="a", cluster="c", site="c"}', values: 0x20 }
      - { series: 'hpc_broker_site_up{instance="b", cluster="c", site="c"}', values: 0x20 }
      - { series: 'hpc_broker_queue_depth{queue="submit"}', values: 9000x20 }
      - { series: 'hpc_broker_jobs_in_doubt{cluster="c"}', values: 3x20 }
      - { series: hpc_broker_outbox_age_seconds, values: 0+60x20 }
      - { series: hpc_broker_dead_letters, values: 1x20 }
      - { series: 'hpc_broker_jobs_ended_total{cluster="c", state="lost"}', values: 0x10 1x9 }
      - { series: 'hpc_broker_unreadable_rows_total{site="c", query="poll"}', values: 0x10 1x9 }
      - { series: 'hpc_broker_job_faults_total{stage="judging"}', values: 0x10 1x9 }
      - { series: hpc_broker_restores_total, values: 0x10 1x9 }
      - { series: hpc_broker_jobs_restored, values: 5x20 }
      - { series: hpc_broker_jobs_unfollowed, values: 2x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="HpcBrokerWorkerNotReady"}', value: 1 }
          - { labels: '{alertname="HpcBrokerSiteDown"}', value: 1 }
          - { labels: '{alertname="HpcBrokerOutputUnreadable"}', value: 1 }
          - { labels: '{alertname="HpcBrokerJobFault"}', value: 1 }
          - { labels: '{alertname="HpcBrokerDatabaseRestored"}', value: 1 }
          - { labels: '{alertname="HpcBrokerJobsNotReconciled"}', value: 1 }
          - { labels: '{alertname="HpcBrokerJobsUnfollowed"}', value: 1 }
          - { labels: '{alertname="HpcBrokerEventsDelayed"}', value: 1 }
          - { labels: '{alertname="HpcBrokerRequestsPileUp"}', value: 1 }
          - { labels: '{alertname="HpcBrokerJobsInDoubt"}', value: 1 }
          - { labels: '{alertname="HpcBrokerJobsLost"}', value: 1 }
          - { labels: '{alertname="HpcBrokerDeadLetters"}', value: 1 }

  - name: a drained cluster may be down, but a broken settings file is reported
    interval: 1m
    input_series:
      - { series: 'hpc_broker_ready{instance="a"}', values: 1x20 }
      - { series: 'hpc_broker_site_up{cluster="c", site="c"}', values: 0x20 }
      - { series: 'hpc_broker_site_drained{cluster="c", site="c"}', values: 1x20 }
      - { series: 'hpc_broker_settings_error{instance="a"}', values: 1x20 }
      - { series: 'hpc_broker_settings_need_restart{instance="a"}', values: 0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="HpcBrokerSettingsNotInForce"}', value: 1 }
