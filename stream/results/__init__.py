"""The answers as typed records, which the page, `top` and `report` show."""
