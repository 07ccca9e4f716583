rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy bus is quiet, also when another worker takes over its gauges
    interval: 1m
    input_series:
      - series: 'relaybus_workers{kind="intake",name="intake",instance="a"}'
        values: 2x10 0x19
      - series: 'relaybus_workers{kind="intake",name="intake",instance="b"}'
        values: _x11 2x19
      - series: 'relaybus_backlog{kind="subscriber",name="s",instance="b"}'
        values: _x11 40x19
      - series: 'relaybus_oldest_due_seconds{kind="subscriber",name="s",instance="b"}'
        values: _x11 3x19
      - series: 'relaybus_handled_total{kind="subscriber",name="s",instance="a",outcome="completed"}'
        values: 0+600x30
      - series: 'relaybus_handled_total{kind="subscriber",name="s",instance="a",outcome="retried"}'
        values: 0+6x30
      - series: 'relaybus_waiting_seconds{kind="subscriber",name="s",instance="b",cause="retrying"}'
        values: _x11 0+60x19
      - series: 'relaybus_waiting_seconds{kind="subscriber",name="s",instance="b",cause="unavailable"}'
        values: _x11 0x16 50 110
      - series: 'relaybus_errors_total{step="claim"}'
        values: 0x27 1x2
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: each trouble has its alert
    interval: 1m
    input_series:
      - series: 'relaybus_held_keys{kind="subscriber",name="s",instance="a"}'
        values: 1x30
      - series: 'relaybus_dead_letters{kind="subscriber",name="s",instance="a"}'
        values: 1x30
      - series: 'relaybus_oldest_due_seconds{kind="subscriber",name="s",instance="a"}'
        values: 0+60x30
      - series: 'relaybus_workers{kind="subscriber",name="s",instance="a"}'
        values: 0x30
      - series: 'relaybus_backlog{kind="subscriber",name="s",instance="a"}'
        values: 5x30
      - series: 'relaybus_workers{kind="mail",name="mail"}'
        values: 1x10 0x19
      - series: 'relaybus_unknown_mail{kind="mail",name="mail"}'
        values: 1x30
      - series: 'relaybus_handled_total{kind="subscriber",name="s",instance="a",outcome="completed"}'
        values: 0+10x30
      - series: 'relaybus_handled_total{kind="subscriber",name="s",instance="a",outcome="retried"}'
        values: 0+10x30
      - series: 'relaybus_errors_total{step="claim"}'
        values: 0+3x30
      - series: 'relaybus_errors_total{step="dead_letter_hook"}'
        values: 0+1x30
      - series: 'relaybus_waiting_seconds{kind="subscriber",name="s",cause="hook_failing"}'
        values: 0+60x30
      - series: 'relaybus_waiting_seconds{kind="subscriber",name="s",cause="retrying"}'
        values: 3000+60x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="RelaybusKeyHeld"}', value: 1 }
          - { labels: '{alertname="RelaybusDeadLetters"}', value: 1 }
          - { labels: '{alertname="RelaybusLag"}', value: 1 }
          - { labels: '{alertname="RelaybusWaiting"}', value: 1 }
          - { labels: '{alertname="RelaybusNoWorker"}', value: 1 }
          - { labels: '{alertname="RelaybusGaugesGone"}', value: 1 }
          - { labels: '{alertname="RelaybusMailInDoubt"}', value: 1 }
          - { labels: '{alertname="RelaybusHandlersFailing"}', value: 1 }
          - { labels: '{alertname="RelaybusDatabaseErrors"}', value: 1 }
          - { labels: '{alertname="RelaybusHookFailed"}', value: 1 }
