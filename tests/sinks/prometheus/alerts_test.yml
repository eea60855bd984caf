# For `promtool test rules`. Each alert has a case that fires and one that must not.
rule_files:
  - ../../../deploy/alerts.yml
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: kinestream_dropped_total{instance="a",stage="sink:trace",reason="queue_full"}
        values: 0x10 7x30
      - series: kinestream_dropped_total{instance="a",stage="trace_file",reason="disk_full"}
        values: _x25 9x15
      - series: kinestream_dropped_total{instance="a",stage="viewer",reason="queue_full"}
        values: 0+5x40
    alert_rule_test:
      - { alertname: KinestreamDropping, eval_time: 9m }
      - alertname: KinestreamDropping
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, stage: "sink:trace", reason: queue_full }
            exp_annotations: { summary: "a drops activities at sink:trace: queue_full" }
      - alertname: KinestreamDropping
        eval_time: 26m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, stage: trace_file, reason: disk_full }
            exp_annotations: { summary: "a drops activities at trace_file: disk_full" }
      - { alertname: KinestreamDropping, eval_time: 38m }

  - interval: 1m
    input_series:
      - series: kinestream_hang_seconds{instance="a",rank="3"}
        values: 0 0 90 0
    alert_rule_test:
      - { alertname: KinestreamHang, eval_time: 1m }
      - alertname: KinestreamHang
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, rank: "3" }
            exp_annotations: { summary: Rank 3 on a has hung for 1m 30s }

  - interval: 1m
    input_series:
      - series: kinestream_gpu_idle_seconds_total{rank="0",device="0",cause="data_loading"}
        values: 0+24x40
      - series: kinestream_gpu_idle_seconds_total{rank="0",device="0",cause="python"}
        values: 0+21x40
      - series: kinestream_gpu_idle_seconds_total{rank="1",device="1",cause="python"}
        values: 0+6x40
    alert_rule_test:
      - { alertname: KinestreamGpuIdle, eval_time: 10m }
      - alertname: KinestreamGpuIdle
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, rank: "0", device: "0" }
            exp_annotations: { summary: GPU 0 of rank 0 is idle 75% of the time }

  # Rank 0 ends well, rank 1 crashes, and rank 2 crashes before its first scrape.
  - interval: 1m
    input_series:
      - series: kinestream_crashes_total{instance="a",rank="0",process="10"}
        values: 0x20 stale
      - series: kinestream_crashes_total{instance="a",rank="1",process="11"}
        values: 0x14 1x4 stale
      - series: kinestream_crashes_total{instance="a",rank="2",process="12"}
        values: _x30 1x4 stale
    alert_rule_test:
      - { alertname: KinestreamCrash, eval_time: 14m }
      - alertname: KinestreamCrash
        eval_time: 15m
        exp_alerts: &rank_1_has_crashed
          - exp_labels: { severity: critical, instance: a, rank: "1", process: "11" }
            exp_annotations: { summary: Rank 1 on a has crashed }
      - { alertname: KinestreamCrash, eval_time: 22m, exp_alerts: *rank_1_has_crashed }
      - { alertname: KinestreamCrash, eval_time: 28m }
      - alertname: KinestreamCrash
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, rank: "2", process: "12" }
            exp_annotations: { summary: Rank 2 on a has crashed }
      - { alertname: KinestreamCrash, eval_time: 36m }

  # Rank 0 leaks for a quarter of an hour, and rank 1 for two minutes.
  - interval: 1m
    input_series:
      - series: kinestream_leak_seconds_left{instance="a",rank="0"}
        values: _x5 6000-60x14 stale
      - series: kinestream_leak_seconds_left{instance="a",rank="1"}
        values: _x8 900x2 stale
    alert_rule_test:
      - { alertname: KinestreamLeak, eval_time: 9m }
      - alertname: KinestreamLeak
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, rank: "0" }
            exp_annotations:
              summary: Rank 0 on a leaks memory, and runs out in about 1h 35m 0s
      - { alertname: KinestreamLeak, eval_time: 21m }

  # Rank 0 is restarted after four hours, and then makes half as many steps.
  - interval: 1m
    input_series:
      - series: kinestream_step_duration_seconds_sum{rank="0",process="1"}
        values: 0+60x240
      - series: kinestream_step_duration_seconds_count{rank="0",process="1"}
        values: 0+60x240
      - series: kinestream_step_duration_seconds_sum{rank="0",process="2"}
        values: _x240 0+60x60
      - series: kinestream_step_duration_seconds_count{rank="0",process="2"}
        values: _x240 0+30x60
      - series: kinestream_step_duration_seconds_sum{rank="1",process="3"}
        values: 0+60x300
      - series: kinestream_step_duration_seconds_count{rank="1",process="3"}
        values: 0+60x300
    alert_rule_test:
      - { alertname: KinestreamStepRegression, eval_time: 235m }
      - alertname: KinestreamStepRegression
        eval_time: 265m
        exp_alerts:
          - exp_labels: { severity: warning, rank: "0" }
            exp_annotations: { summary: Steps of rank 0 take 2.0 times as long as before }

  # On one agent, slow job b follows quick job a, which is no regression. Job c has one.
  - interval: 1m
    input_series:
      - series: kinestream_process_info{rank="0",process="1",group="a",job_name="a"}
        values: 1x240 stale
      - series: kinestream_step_duration_seconds_sum{rank="0",process="1"}
        values: 0+60x240
      - series: kinestream_step_duration_seconds_count{rank="0",process="1"}
        values: 0+6000x240
      - series: kinestream_process_info{rank="0",process="2",group="b",job_name="b"}
        values: _x240 1x60
      - series: kinestream_step_duration_seconds_sum{rank="0",process="2"}
        values: _x240 0+60x60
      - series: kinestream_step_duration_seconds_count{rank="0",process="2"}
        values: _x240 0+30x60
      - series: kinestream_process_info{rank="0",process="3",group="c",job_name="c"}
        values: 1x300
      - series: kinestream_step_duration_seconds_sum{rank="0",process="3"}
        values: 0+60x300
      - series: kinestream_step_duration_seconds_count{rank="0",process="3"}
        values: 0+60x240 14420+20x59
    alert_rule_test:
      - alertname: KinestreamStepRegression
        eval_time: 265m
        exp_alerts:
          - exp_labels: { severity: warning, rank: "0", job_name: c }
            exp_annotations: { summary: Steps of rank 0 of job c take 3.0 times as long as before }

  - interval: 1m
    input_series:
      - series: kinestream_straggler_wait_ratio{rank="2"}
        values: 0.25x10
    alert_rule_test:
      - { alertname: KinestreamStraggler, eval_time: 2m }
      - alertname: KinestreamStraggler
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, rank: "2" }
            exp_annotations: { summary: The other ranks wait for rank 2 25% of the time }

  - interval: 1m
    input_series:
      - series: kinestream_cause_saving_ratio{rule="stage_imbalance",rank="6"}
        values: 0.15x20
      - series: kinestream_cause_saving_ratio{rule="slow_link",rank="1"}
        values: 0.06x20
      - series: kinestream_cause_saving_ratio{rule="straggler",rank="2"}
        values: 0.25x20
    alert_rule_test:
      - { alertname: KinestreamSlowJob, eval_time: 10m }
      - alertname: KinestreamSlowJob
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: warning, rule: stage_imbalance, rank: "6" }
            exp_annotations: { summary: Fixing stage_imbalance on rank 6 would save 15% of each step }

  - interval: 1m
    input_series:
      - series: kinestream_uncounted_loss_end_timestamp_seconds{instance="a",stage="agent",reason="died"}
        values: _x10 590x20
      - series: kinestream_uncounted_loss_end_timestamp_seconds{instance="a",stage="job",reason="cut_off"}
        values: _x10 590x20
    alert_rule_test:
      - alertname: KinestreamUncountedLoss
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, stage: agent, reason: died }
            exp_annotations: { summary: "a has lost activities at agent: died" }
      - { alertname: KinestreamUncountedLoss, eval_time: 20m }

  - interval: 1m
    input_series:
      - series: kinestream_stuck_rank{group="j",rank="1",line="sync (train.py:8)"}
        values: _ _ 1 1
    alert_rule_test:
      - { alertname: KinestreamStuckRank, eval_time: 1m }
      - alertname: KinestreamStuckRank
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, group: j, rank: "1", line: "sync (train.py:8)" }
            exp_annotations: { summary: "Job j hangs because of rank 1, which is at sync (train.py:8)" }

  - interval: 1m
    input_series:
      - { series: 'up{job="kinestream",instance="a"}', values: 1 0 1 0x10 }
      - { series: 'up{job="other",instance="b"}', values: 0x12 }
      - { series: 'kinestream_slowdown_ratio{group="j",rank="1"}', values: _ 1.5x12 }
      - { series: 'kinestream_budget_ratio{job="k",instance="a"}', values: 0.01x30 }
      - { series: 'kinestream_overhead_ratio{job="k",instance="a",rank="0"}', values: 0.011x30 }
      - { series: 'kinestream_overhead_ratio{job="k",instance="a",rank="1"}', values: 0.04x30 }
      # A first minute, and a run that ended in its own.
      - { series: 'kinestream_overhead_ratio{job="k",instance="a",rank="2"}', values: _x9 0.3 0.3 0.009x20 }
      - { series: 'kinestream_overhead_ratio{job="k",instance="a",rank="3"}', values: _x9 0.3 0.3 0.3 stale }
      - { series: 'kinestream_overhead_ratio{job="k",instance="b",rank="0"}', values: 0.3x30 }
      - { series: 'kinestream_upload_failures_total{instance="a"}', values: 0+12x30 }
      - { series: 'kinestream_upload_failures_total{instance="b"}', values: 0 3x30 }
    alert_rule_test:
      - { alertname: KinestreamAgentDown, eval_time: 4m }
      - alertname: KinestreamAgentDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: kinestream, instance: a }
            exp_annotations: { summary: "The agent at a does not answer, so its jobs are not profiled" }
      - { alertname: KinestreamSlowdown, eval_time: 4m }
      - alertname: KinestreamSlowdown
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, group: j, rank: "1" }
            exp_annotations: { summary: Steps of rank 1 of job j keep taking 1.5 times as long as usual }
      - alertname: KinestreamOverBudget
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: k, instance: a, rank: "1" }
            exp_annotations: { summary: "Profiling costs rank 1 on a 4%, which is over its budget" }
      - alertname: KinestreamUploadsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: a cannot upload its store }
