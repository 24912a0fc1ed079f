-- A state change of a batch job. The site is not part of the key, because a job can move between sites.
CREATE TABLE IF NOT EXISTS JobStatus (
    jobId VARCHAR(255),
    owner VARCHAR(255),
    vo VARCHAR(64),                 -- virtual organisation
    site VARCHAR(64),
    queue VARCHAR(64),
    state VARCHAR(16) NOT NULL,     -- Submitted, Queued, Running, Done, Failed or Cancelled
    exitCode INTEGER,
    cpuTime DOUBLE,                 -- seconds
    PRIMARY KEY (jobId)
)
