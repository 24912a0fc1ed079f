"""The stable codes of all errors, and their HTTP statuses."""

from enum import StrEnum
from typing import Self


class ErrorCode(StrEnum):
    """A value of `RGMAError.code`. The values are public and never change.

    `http_status` is the status of a permanent error with this code: 400 unless it follows the value. A temporary
    error always has status 503.
    """

    http_status: int

    def __new__(cls, value: str, http_status: int = 400) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.http_status = http_status
        return member

    BAD_BACKUP = "bad_backup"
    BAD_CERTIFICATE = "bad_certificate"
    BAD_COMMAND = "bad_command"
    BAD_CURSOR = "bad_cursor"
    BAD_DEFINITION = "bad_definition"
    BAD_FILE = "bad_file"
    BAD_HANDLE = "bad_handle"
    BAD_KEY = "bad_key"
    BAD_MAPPING = "bad_mapping"
    BAD_PARAMS = "bad_params"
    BAD_RECORD = "bad_record"
    BAD_REPORT = "bad_report"
    BAD_REQUEST = "bad_request"
    BAD_ROW = "bad_row"
    BAD_SETTING = "bad_setting"
    BAD_SOURCE = "bad_source"
    BAD_SQL = "bad_sql"
    BAD_URL = "bad_url"
    BAD_VALUE = "bad_value"
    BEYOND_REPAIR = "beyond_repair"
    BUSY = "busy"
    CANNOT_LISTEN = "cannot_listen"
    CANNOT_START = "cannot_start"
    COLUMNS_CHANGED = "columns_changed"
    CONSUMER_CLOSED = "consumer_closed"
    DATA_DAMAGED = "data_damaged"
    DISK_ERROR = "disk_error"
    EVALUATION_FAILED = "evaluation_failed"
    FOLDER_IN_USE = "folder_in_use"
    FOLDER_NOT_EMPTY = "folder_not_empty"
    FORBIDDEN = "forbidden", 403
    FUTURE_TIMESTAMP = "future_timestamp"
    GAP = "gap", 410
    GRANT_SUSPENDED = "grant_suspended"
    IN_USE = "in_use", 409
    INTERNAL = "internal", 500
    ISSUER_UNREACHABLE = "issuer_unreachable"
    KEY_CONFLICT = "key_conflict", 409
    LOG_DAMAGED = "log_damaged", 500
    LOG_FULL = "log_full"
    METHOD_NOT_ALLOWED = "method_not_allowed", 405
    MISSING_VALUE = "missing_value"
    NAME_CONFLICT = "name_conflict", 409
    NEWER_FORMAT = "newer_format"
    NO_BROWSER = "no_browser"
    NO_CLEANUP = "no_cleanup"
    NO_PRIMARY_KEY = "no_primary_key"
    NO_REGISTRY = "no_registry"
    NO_SUCH_GRANT = "no_such_grant"
    NO_TOKEN = "no_token"
    NOT_A_DATA_FOLDER = "not_a_data_folder"
    NOT_A_REGISTRY = "not_a_registry"
    NOT_DECLARED = "not_declared"
    NOT_FOUND = "not_found", 404
    OTHER_GRID = "other_grid"
    OTHER_SITE = "other_site"
    OUTSIDE_PREDICATE = "outside_predicate"
    PARTIAL_WRITE = "partial_write"
    PAUSED = "paused"
    PRODUCER_CLOSED = "producer_closed"
    REGISTRY_REFUSED = "registry_refused"
    REQUEST_TIMEOUT = "request_timeout"
    RESERVED_NAME = "reserved_name"
    RESTORE_UNCONFIRMED = "restore_unconfirmed"
    RETIRED = "retired"
    SITE_UNREACHABLE = "site_unreachable"
    SPOOL_FULL = "spool_full"
    SPOOL_IN_USE = "spool_in_use"
    STANDBY = "standby"
    STOPPING = "stopping"
    STORE_ERROR = "store_error"
    STORE_UNREACHABLE = "store_unreachable"
    TABLE_EXISTS = "table_exists", 409
    TABLE_QUARANTINED = "table_quarantined"
    TAKEN_OVER = "taken_over", 409
    TOKEN_CHANGED = "token_changed"
    TOO_LARGE = "too_large", 413
    TOO_SLOW = "too_slow"
    UNAUTHORIZED = "unauthorized", 401
    UNKNOWN_ANSWER = "unknown_answer", 404
    UNKNOWN_COLUMN = "unknown_column"
    UNKNOWN_CONSUMER = "unknown_consumer", 404
    UNKNOWN_FOLLOWER = "unknown_follower", 404
    UNKNOWN_FUNCTION = "unknown_function"
    UNKNOWN_PRODUCER = "unknown_producer", 404
    UNKNOWN_SITE = "unknown_site", 404
    UNKNOWN_STORE = "unknown_store"
    UNKNOWN_SUBMISSION = "unknown_submission", 404
    UNKNOWN_TABLE = "unknown_table", 404
    UNKNOWN_TOKEN = "unknown_token", 404
    UNREACHABLE = "unreachable"
    UNSUPPORTED_FORMAT = "unsupported_format", 415
    UNSUPPORTED_SQL = "unsupported_sql"
