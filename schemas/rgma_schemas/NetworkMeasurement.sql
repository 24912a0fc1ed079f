-- A measurement of the network path between two hosts.
CREATE TABLE IF NOT EXISTS NetworkMeasurement (
    sourceSite VARCHAR(64),
    sourceHost VARCHAR(255),
    targetSite VARCHAR(64),
    targetHost VARCHAR(255),
    tool VARCHAR(32),
    roundTripTime DOUBLE,   -- seconds
    packetLoss DOUBLE,      -- from 0 to 1
    throughput DOUBLE,      -- bits per second
    PRIMARY KEY (sourceHost, targetHost, tool)
)
