groups:
  - name: meltline
    rules:
      - alert: MeltlineDown
        expr: up{job="meltline"} == 0 or meltline_stale == 1
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "meltline on {{ $labels.instance }} does not report"}

      - alert: MeltlinePumpsStoppedUnderIce
        expr: meltline_pumps_halted == 1 and meltline_melting == 1
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "Ice is on the melt head, and the pumps stand still"}

      - alert: MeltlineAlarmUnheeded
        expr: meltline_alarm_unacknowledged == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Nobody has acknowledged the alarm {{ $labels.alarm }}"}

      - alert: MeltlineBacklogGrows
        expr: meltline_items_pending > 500 and deriv(meltline_items_pending[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Images arrive faster than they are processed"}

      - alert: MeltlineItemsRejected
        expr: increase(meltline_items_total{outcome="rejected"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Files from the instrument were rejected"}

      - alert: MeltlineDiskFillsUp
        expr: predict_linear(meltline_disk_free_bytes[30m], 6 * 3600) < 0 and meltline_recording == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The disk will be full within six hours"}
