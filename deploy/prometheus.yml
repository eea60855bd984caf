# One target for each host's agent, or a hub in place of them all.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kinestream
    # An agent that listens beyond loopback, or that several users share, has a token:
    # authorization:
    #   credentials_file: /etc/prometheus/kinestream-token
    static_configs:
      - targets: ["127.0.0.1:9477"]
    # Agents that were given --targets-dir with this folder:
    file_sd_configs:
      - files: [targets/*.json]
        refresh_interval: 30s # a network file system reports no changes
