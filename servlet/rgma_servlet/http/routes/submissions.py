"""Routes for submissions."""

from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.ingest.reports.submissions import SubmissionService


def build_routes(submission_service: SubmissionService) -> ApiBlueprint:
    blueprint = ApiBlueprint("submissions")
    route = blueprint.define_route

    @route("POST", "/submissions", "Report")
    def submit_report(call: Call) -> object:
        """Queue a report for extraction with `?mapping=` (default rteval). The response has the submission's `id`."""
        query_arguments, idempotency_key = call.request.target.arguments, call.request.headers.get("idempotency-key")
        mapping, name = query_arguments.get("mapping") or "rteval", query_arguments.get("name") or None
        return submission_service.submit_report(call.principal, call.body, mapping, name, idempotency_key)

    @route("GET", "/submissions")
    def list_submissions(call: Call) -> object:
        """List the caller's submissions, or all for the role `monitor`, oldest first."""
        return {"submissions": submission_service.list_submissions(call.principal)}

    @route("GET", "/submissions/<submission>")
    def get_submission_status(call: Call, submission: str) -> object:
        """Get a submission's `state`: queued, running, done (with `rows` per table) or failed (with `reason`)."""
        return submission_service.get_status(call.principal, submission)

    @route("POST", "/submissions/<submission>/retry")
    def retry_submission(call: Call, submission: str) -> None:
        """Queue a failed submission again."""
        submission_service.retry_submission(call.principal, submission)

    @route("DELETE", "/submissions/<submission>")
    def drop_submission(call: Call, submission: str) -> None:
        """Delete a finished or failed submission and its report. Its tuples remain."""
        submission_service.drop_submission(call.principal, submission)

    return blueprint
