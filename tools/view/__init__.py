"""Shows the store on the page, for `kinestream view` and beside a live agent."""
