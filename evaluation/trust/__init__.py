"""Can the judge be believed? Certificates, audits and the anchor."""
