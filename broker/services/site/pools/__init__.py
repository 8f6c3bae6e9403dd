"""The services that run a site's pools. `jobs/pools/` has their rules, and says how a pool works."""
