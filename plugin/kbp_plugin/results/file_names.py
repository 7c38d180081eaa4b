"""The names of the files and directories in an output directory."""

PLAN_FILE = "plan.mat"
OBJECTIVES_FILE = "objectives.mat"  # replaces the plan in a batch that only predicts
REPORT_FILE = "report.html"
RESULT_FILE = "result.json"
DICOM_DIRECTORY = "dicom"

CASES_DIRECTORY = "cases"
SUMMARY_FILE = "summary.csv"
OVERVIEW_FILE = "overview.html"

REVIEW_DIRECTORY = "review"
RECORD_FILE = "record.jsonl"
ARCHIVE_DIRECTORY = "archive"
