# Alert rules for relaybus. One worker exports a store's gauges, so each rule takes the maximum over all
# processes. If one Prometheus watches several databases, add the label that tells them apart to each `by`.
groups:
  - name: relaybus
    rules:
      - alert: RelaybusKeyHeld
        expr: max by (kind, name) (relaybus_held_keys) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A dead letter of {{ $labels.name }} holds its key."
          description: "Later events of that key wait. Run `relaybus dead`, then requeue or bury it."

      - alert: RelaybusDeadLetters
        expr: max by (kind, name) (relaybus_dead_letters) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.name }} has work that failed for good."
          description: "Run `relaybus stats`, and then `relaybus dead`, `relaybus mail list` or `relaybus intake list`."

      - alert: RelaybusLag
        expr: max by (kind, name) (relaybus_oldest_due_seconds) > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Work of {{ $labels.name }} has been due for over five minutes."
          description: "Run `relaybus stats`, and `relaybus why KEY` for one key."

      - alert: RelaybusOutage
        expr: max by (kind, name, cause) (relaybus_waiting_seconds{cause=~"unavailable|mail_transport_down|mail_sender_refused"}) > 60
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "What {{ $labels.name }} depends on is away, and its work waits."
          description: "Run `relaybus stats` for the cause. The work goes on by itself once that is fixed."

      - alert: RelaybusWaiting
        expr: max by (kind, name, cause) (relaybus_waiting_seconds{cause!~"unavailable|mail_transport_down|mail_sender_refused|hook_failing"}) > 3600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Work of {{ $labels.name }} has been put off for over an hour: {{ $labels.cause }}."
          description: "Run `relaybus doctor` for the cause and its remedy."

      - alert: RelaybusNoWorker
        expr: max by (kind, name) (relaybus_workers) == 0 and max by (kind, name) (relaybus_backlog) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }} has work and no worker."
          description: "Start its service. If that is gone for good, run `relaybus remove`."

      - alert: RelaybusGaugesGone
        expr: max by (kind, name) (max_over_time(relaybus_workers{kind!="subscriber"}[1d])) > 0 unless max by (kind, name) (relaybus_workers) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No worker reports the gauges of {{ $labels.name }} any more."
          description: "Its workers are down, or cannot be scraped. The name `intake` stands for the whole bus."

      - alert: RelaybusMailInDoubt
        expr: max by (kind, name) (relaybus_unknown_mail) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Mail of the queue {{ $labels.name }} may or may not have gone out."
          description: "Look for it in the provider's log, then run `relaybus mail resolve`."

      - alert: RelaybusHandlersFailing
        expr: sum by (kind, name) (rate(relaybus_handled_total{outcome=~"retried|dead"}[10m])) > 0.1 * sum by (kind, name) (rate(relaybus_handled_total[10m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over a tenth of the attempts of {{ $labels.name }} fail."
          description: "Run `relaybus deliveries --state pending` for their failures."

      - alert: RelaybusDatabaseErrors
        expr: sum by (step) (increase(relaybus_errors_total{step!="dead_letter_hook"}[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Workers keep failing at the step {{ $labels.step }}."
          description: "Their logs have the error. Check the database, and run `relaybus doctor`."

      - alert: RelaybusHookFailed
        expr: max by (kind, name) (relaybus_waiting_seconds{cause="hook_failing"}) > 60
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "The hook for dead letters of {{ $labels.name }} keeps failing."
          description: "Their keys wait for it. Run `relaybus stats` for its error."
