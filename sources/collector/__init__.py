"""Live jobs. These modules are the agent's end; `job`, `site` and `native` run in the job."""
