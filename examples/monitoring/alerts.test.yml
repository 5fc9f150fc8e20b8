# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 10s

tests:
  - interval: 10s
    input_series:
      - {series: 'meltline_melting{job="meltline"}', values: "1x30"}
      - {series: 'meltline_pumps_halted{job="meltline"}', values: "0x5 1x24"}
      - {series: 'meltline_alarm_unacknowledged{alarm="clog"}', values: "1x11 0x18"}
      - {series: 'meltline_items_total{outcome="rejected"}', values: "0x20 1x9"}
    alert_rule_test:
      - {eval_time: 50s, alertname: MeltlinePumpsStoppedUnderIce, exp_alerts: []}
      - eval_time: 2m
        alertname: MeltlinePumpsStoppedUnderIce
        exp_alerts:
          - exp_labels: {severity: critical, job: meltline}
            exp_annotations: {summary: "Ice is on the melt head, and the pumps stand still"}
      - eval_time: 90s
        alertname: MeltlineAlarmUnheeded
        exp_alerts:
          - exp_labels: {severity: critical, alarm: clog}
            exp_annotations: {summary: "Nobody has acknowledged the alarm clog"}
      - {eval_time: 3m, alertname: MeltlineAlarmUnheeded, exp_alerts: []}
      - eval_time: 4m
        alertname: MeltlineItemsRejected
        exp_alerts:
          - exp_labels: {severity: warning, outcome: rejected}
            exp_annotations: {summary: "Files from the instrument were rejected"}
