"""Why a job has stopped: who waits for whom, and which rank failed first."""
