# One target for each host's agent, or a hub in place of them all.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kinestream
    # An agent that listens beyond loopback has a token:
    # authorization:
    #   credentials_file: /etc/prometheus/kinestream-token
    static_configs:
      - targets: ["127.0.0.1:9477"]
