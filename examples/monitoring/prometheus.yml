global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: meltline
    static_configs:
      - targets: ["localhost:8765"]
    # With a token:
    # authorization:
    #   credentials_file: /etc/meltline/token.txt
