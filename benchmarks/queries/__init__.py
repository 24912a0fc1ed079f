"""Query latency beside ClickHouse, InfluxDB and another installation of R-GMA."""
