-- The result of a service probe.
CREATE TABLE IF NOT EXISTS ServiceStatus (
    site VARCHAR(64),
    endpoint VARCHAR(255),
    serviceType VARCHAR(64),
    status VARCHAR(16) NOT NULL,    -- OK, WARNING, CRITICAL or UNKNOWN
    responseTime DOUBLE,            -- seconds
    message TEXT,
    PRIMARY KEY (site, endpoint)
)
