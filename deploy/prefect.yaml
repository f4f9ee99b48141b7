# For teams that manage deployments with `prefect deploy`. From the repository's root:
#   LOOKALIKE_STORE=s3://bucket/store prefect --no-prompt deploy --all --prefect-file deploy/prefect.yaml
# The workers need Lookalike installed. A setting that isn't under `settings` comes from their LOOKALIKE_* variables.
# Give them LOOKALIKE_CATALOGUE that way, since its URL may hold a secret and anyone on the server can read parameters.
name: lookalike
pull: []

definitions:
  common: &common
    name: lookalike
    tags: [lookalike]
    work_pool:
      name: lookalike
    parameters:
      settings: &settings
        store: "{{ $LOOKALIKE_STORE }}"
    # A run that finds the one before it still going is dropped, so missed nights don't pile up.
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}

deployments:
  - <<: *common
    entrypoint: lookalike.flows.reindexing.reindex
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}

  - <<: *common
    entrypoint: lookalike.flows.pruning.prune
    schedules:
      - {cron: "0 14 * * 0", timezone: UTC}

  # To embed ahead of a rollout, add `model:` beside `settings:` and make the schedule active.
  - <<: *common
    entrypoint: lookalike.flows.backfilling.backfill
    parameters:
      settings:
        <<: *settings
        max_minutes: 45
    schedules:
      - {cron: "0 * * * *", timezone: UTC, active: false}

  - <<: *common
    entrypoint: lookalike.flows.reindexing.rollout
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    triggers:
      - type: event
        expect: [lookalike.model.ready]
        match:
          prefect.resource.id: "lookalike.store.{{ $LOOKALIKE_STORE }}"
        parameters:
          model: "{{ event.payload.model }}"
