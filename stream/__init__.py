"""Activities and what is computed from them. Imports no other part of kinestream."""
