"""All that is specific to one engine. Each uses only `hangdoctor` and `hangdoctor.plugin`."""
