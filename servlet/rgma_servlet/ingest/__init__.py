"""Every way that tuples enter: producers, inserts, imports, agents and reports.

An insert takes one of two paths from its route to the disk. The batch path runs on the event loop, for small vectors:

    http.routes.batches                     decodes each request of a batch
        InsertPlanner.find_plan             returns the cached checks of the producer, the declaration and the grant
    SmallInsertService.try_insert
        RowConverter.convert_rows           checks the types
        GroupCommitter.submit
    GroupCommitter.start_commit             once for the batch
        RowChecker.evaluate_checks          checks the row rules and the predicates
        LogWriter.write_group               or `try_write_single`, for a lone insert

A request that is large or fails a check has stored nothing. It takes the full path, in a thread, which reports errors:

    http.routes.producers.insert_tuples     decodes the request
    InsertService.insert
        prepare_insert
            ProducerService                 finds the producer, and records its heartbeat
            Authorizer.authorize_insert     checks the principal's grant
            VectorValidator.validate_insert checks the declaration, the types, the row rule and the predicate
            LogRetention.enforce_size_limit rejects the insert if the log is full
        write_inserts                       calls LogWriter.write_request

Line protocol has the same two paths: `agents.small_writes` and `agents.writer`. All of them end here:

    LogWriter.write_group
        TableLog.append                     detects a retry, or adds the vector to a log record
        sync_logs                           syncs all the group's logs; a `stream` producer does not wait for this

The response is sent then. The `wal` package describes how the record reaches the store and the consumers.
"""
