# A relay's endpoint and an SMTP server are away, with three events and one mail waiting. These series are what
# the gauges show then: the module `alerts` of the test suite stages the outage, and fails if they differ.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 3m
    input_series:
      - series: 'relaybus_oldest_due_seconds{kind="mail",name="mail"}'
        values: _ 180 360 540 720
      - series: 'relaybus_oldest_due_seconds{kind="subscriber",name="billing"}'
        values: _ 180 360 540 720
      - series: 'relaybus_waiting_seconds{kind="mail",name="mail",cause="mail_transport_down"}'
        values: _ 180 360 540 720
      - series: 'relaybus_waiting_seconds{kind="subscriber",name="billing",cause="unavailable"}'
        values: _ 180 360 540 720
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="RelaybusOutage"}', value: 2 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="RelaybusOutage"}', value: 2 }
          - { labels: '{alertname="RelaybusLag"}', value: 2 }
