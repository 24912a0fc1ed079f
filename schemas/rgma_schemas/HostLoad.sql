-- The load and memory use of a host.
CREATE TABLE IF NOT EXISTS HostLoad (
    site VARCHAR(64),
    host VARCHAR(255),
    load1 DOUBLE,           -- load averages over 1, 5 and 15 minutes
    load5 DOUBLE,
    load15 DOUBLE,
    cores INTEGER,
    memoryUsed BIGINT,      -- bytes
    memoryTotal BIGINT,
    PRIMARY KEY (site, host)
)
