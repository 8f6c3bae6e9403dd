# Written by ./scripts/generate-schemas.
asyncapi: 3.0.0
info:
  title: hpc-broker
  version: 0.1.0
  description: 'Runs jobs on Slurm, PBS, Torque and Grid Engine clusters, and announces each change of their state.


    Publish requests to the topic exchange `hpc.requests`, persistently and with confirms.

    Bind a queue of your own to the topic exchange `hpc.events`.

    `hpc` is the default `namespace`, which an operator may change.

    A request and its reply are MessagePack instead of JSON when `content_type` is `application/msgpack`.

    '
defaultContentType: application/json
servers:
  rabbitmq:
    host: localhost:5672
    protocol: amqp
    protocolVersion: 0.9.1
channels:
  request.submit:
    address: '{tenant}.submit'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      submit:
        $ref: '#/components/messages/request.submit'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.rerun:
    address: '{tenant}.rerun'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      rerun:
        $ref: '#/components/messages/request.rerun'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.cancel:
    address: '{tenant}.cancel'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      cancel:
        $ref: '#/components/messages/request.cancel'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.hold:
    address: '{tenant}.hold'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      hold:
        $ref: '#/components/messages/request.hold'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.release:
    address: '{tenant}.release'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      release:
        $ref: '#/components/messages/request.release'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.signal:
    address: '{tenant}.signal'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      signal:
        $ref: '#/components/messages/request.signal'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.update:
    address: '{tenant}.update'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      update:
        $ref: '#/components/messages/request.update'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.bulk:
    address: '{tenant}.bulk'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      bulk:
        $ref: '#/components/messages/request.bulk'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.drain:
    address: '{tenant}.drain'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      drain:
        $ref: '#/components/messages/request.drain'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.pause:
    address: '{tenant}.pause'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      pause:
        $ref: '#/components/messages/request.pause'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.resume:
    address: '{tenant}.resume'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      resume:
        $ref: '#/components/messages/request.resume'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.get:
    address: '{tenant}.get'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      get:
        $ref: '#/components/messages/request.get'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.list:
    address: '{tenant}.list'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      list:
        $ref: '#/components/messages/request.list'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.history:
    address: '{tenant}.history'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      history:
        $ref: '#/components/messages/request.history'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.usage:
    address: '{tenant}.usage'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      usage:
        $ref: '#/components/messages/request.usage'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.logs:
    address: '{tenant}.logs'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      logs:
        $ref: '#/components/messages/request.logs'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.fetch:
    address: '{tenant}.fetch'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      fetch:
        $ref: '#/components/messages/request.fetch'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.clusters:
    address: '{tenant}.clusters'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      clusters:
        $ref: '#/components/messages/request.clusters'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.nodes:
    address: '{tenant}.nodes'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      nodes:
        $ref: '#/components/messages/request.nodes'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.explain:
    address: '{tenant}.explain'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      explain:
        $ref: '#/components/messages/request.explain'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.count:
    address: '{tenant}.count'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      count:
        $ref: '#/components/messages/request.count'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.tenants:
    address: '{tenant}.tenants'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      tenants:
        $ref: '#/components/messages/request.tenants'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  request.audit:
    address: '{tenant}.audit'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      audit:
        $ref: '#/components/messages/request.audit'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.requests
          type: topic
          durable: true
  replies:
    address: null
    description: The queue that the request names in `reply_to`.
    messages:
      job:
        $ref: '#/components/messages/reply.job'
      jobs:
        $ref: '#/components/messages/reply.jobs'
      events:
        $ref: '#/components/messages/reply.events'
      usage:
        $ref: '#/components/messages/reply.usage'
      log:
        $ref: '#/components/messages/reply.log'
      files:
        $ref: '#/components/messages/reply.files'
      clusters:
        $ref: '#/components/messages/reply.clusters'
      nodes:
        $ref: '#/components/messages/reply.nodes'
      explanation:
        $ref: '#/components/messages/reply.explanation'
      count:
        $ref: '#/components/messages/reply.count'
      bulk:
        $ref: '#/components/messages/reply.bulk'
      tenants:
        $ref: '#/components/messages/reply.tenants'
      audit:
        $ref: '#/components/messages/reply.audit'
      error:
        $ref: '#/components/messages/reply.error'
    bindings:
      amqp:
        is: queue
        queue:
          exclusive: true
  event.job.state:
    address: '{tenant}.job.{state}.{cluster}.{job_id}'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
      state:
        $ref: '#/components/parameters/state'
      cluster:
        $ref: '#/components/parameters/cluster'
      job_id:
        $ref: '#/components/parameters/job_id'
    messages:
      job.state:
        $ref: '#/components/messages/event.job.state'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.task.state:
    address: '{tenant}.task.{state}.{cluster}.{job_id}'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
      state:
        $ref: '#/components/parameters/state'
      cluster:
        $ref: '#/components/parameters/cluster'
      job_id:
        $ref: '#/components/parameters/job_id'
    messages:
      task.state:
        $ref: '#/components/messages/event.task.state'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.job.usage:
    address: '{tenant}.usage.{cluster}.{job_id}'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
      cluster:
        $ref: '#/components/parameters/cluster'
      job_id:
        $ref: '#/components/parameters/job_id'
    messages:
      job.usage:
        $ref: '#/components/messages/event.job.usage'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.job.updated:
    address: '{tenant}.updated.{cluster}.{job_id}'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
      cluster:
        $ref: '#/components/parameters/cluster'
      job_id:
        $ref: '#/components/parameters/job_id'
    messages:
      job.updated:
        $ref: '#/components/messages/event.job.updated'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.job.stuck:
    address: '{tenant}.stuck.{cluster}.{job_id}'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
      cluster:
        $ref: '#/components/parameters/cluster'
      job_id:
        $ref: '#/components/parameters/job_id'
    messages:
      job.stuck:
        $ref: '#/components/messages/event.job.stuck'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.refused:
    address: '{tenant}.refused'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      refused:
        $ref: '#/components/messages/event.refused'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.tenant.pause:
    address: '{tenant}.pause'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      tenant.pause:
        $ref: '#/components/messages/event.tenant.pause'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.tenant.budget:
    address: '{tenant}.budget'
    parameters:
      tenant:
        $ref: '#/components/parameters/tenant'
    messages:
      tenant.budget:
        $ref: '#/components/messages/event.tenant.budget'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.cluster.health:
    address: _.cluster.{cluster}
    parameters:
      cluster:
        $ref: '#/components/parameters/cluster'
    messages:
      cluster.health:
        $ref: '#/components/messages/event.cluster.health'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.node.state:
    address: _.node.{cluster}
    parameters:
      cluster:
        $ref: '#/components/parameters/cluster'
    messages:
      node.state:
        $ref: '#/components/messages/event.node.state'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
  event.cluster.drain:
    address: _.drain.{cluster}
    parameters:
      cluster:
        $ref: '#/components/parameters/cluster'
    messages:
      cluster.drain:
        $ref: '#/components/messages/event.cluster.drain'
    bindings:
      amqp:
        is: routingKey
        exchange:
          name: hpc.events
          type: topic
          durable: true
operations:
  request.submit:
    action: receive
    summary: Run a job. Sending it again returns the same job; another job under the same id is a `conflict`.
    channel:
      $ref: '#/channels/request.submit'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/job'
      - $ref: '#/channels/replies/messages/error'
  request.rerun:
    action: receive
    summary: Make new jobs from finished ones that did not complete, and from those cancelled because of them.
    channel:
      $ref: '#/channels/request.rerun'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/jobs'
      - $ref: '#/channels/replies/messages/error'
  request.cancel:
    action: receive
    summary: End a job, some tasks of an array, or every unfinished job with some labels.
    channel:
      $ref: '#/channels/request.cancel'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/job'
      - $ref: '#/channels/replies/messages/jobs'
      - $ref: '#/channels/replies/messages/error'
  request.hold:
    action: receive
    summary: Keep a job from starting.
    channel:
      $ref: '#/channels/request.hold'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/job'
      - $ref: '#/channels/replies/messages/error'
  request.release:
    action: receive
    summary: Let a held job start.
    channel:
      $ref: '#/channels/request.release'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/job'
      - $ref: '#/channels/replies/messages/error'
  request.signal:
    action: receive
    summary: Send a signal to a running script, at most once.
    channel:
      $ref: '#/channels/request.signal'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/job'
      - $ref: '#/channels/replies/messages/error'
  request.update:
    action: receive
    summary: Change a job's cluster, queue, QOS or resources. Once it is submitted, the scheduler decides.
    channel:
      $ref: '#/channels/request.update'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/job'
      - $ref: '#/channels/replies/messages/error'
  request.bulk:
    action: receive
    summary: Cancel, hold, release or rerun the jobs that pass a filter, up to 1,000 with each request.
    channel:
      $ref: '#/channels/request.bulk'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/bulk'
      - $ref: '#/channels/replies/messages/error'
  request.drain:
    action: receive
    summary: 'For operators: stop submitting to a cluster, and go on following the jobs that it has.'
    channel:
      $ref: '#/channels/request.drain'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/clusters'
      - $ref: '#/channels/replies/messages/error'
  request.pause:
    action: receive
    summary: 'For operators: stop submitting a tenant''s jobs, and go on following those that were submitted.'
    channel:
      $ref: '#/channels/request.pause'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/tenants'
      - $ref: '#/channels/replies/messages/error'
  request.resume:
    action: receive
    summary: 'For operators: undo a `drain` or a `pause`.'
    channel:
      $ref: '#/channels/request.resume'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/clusters'
      - $ref: '#/channels/replies/messages/tenants'
      - $ref: '#/channels/replies/messages/error'
  request.get:
    action: receive
    summary: Ask for a job, or for one task of an array.
    channel:
      $ref: '#/channels/request.get'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/job'
      - $ref: '#/channels/replies/messages/error'
  request.list:
    action: receive
    summary: 'Ask for the tenant''s jobs, newest first: by their end if that is filtered on, or else by acceptance.'
    channel:
      $ref: '#/channels/request.list'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/jobs'
      - $ref: '#/channels/replies/messages/error'
  request.history:
    action: receive
    summary: 'Ask for past events, oldest first: one job''s, or all the tenant''s.'
    channel:
      $ref: '#/channels/request.history'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/events'
      - $ref: '#/channels/replies/messages/error'
  request.usage:
    action: receive
    summary: Ask what the tenant's finished jobs consumed.
    channel:
      $ref: '#/channels/request.usage'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/usage'
      - $ref: '#/channels/replies/messages/error'
  request.logs:
    action: receive
    summary: Ask for a piece of a job's output, while it runs or after.
    channel:
      $ref: '#/channels/request.logs'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/log'
      - $ref: '#/channels/replies/messages/error'
  request.fetch:
    action: receive
    summary: Ask for the content of a finished job's stored outputs, a bounded piece at a time.
    channel:
      $ref: '#/channels/request.fetch'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/files'
      - $ref: '#/channels/replies/messages/error'
  request.clusters:
    action: receive
    summary: Ask for the clusters that the tenant may use, with their health, load and queues.
    channel:
      $ref: '#/channels/request.clusters'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/clusters'
      - $ref: '#/channels/replies/messages/error'
  request.nodes:
    action: receive
    summary: Ask for a cluster's nodes.
    channel:
      $ref: '#/channels/request.nodes'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/nodes'
      - $ref: '#/channels/replies/messages/error'
  request.explain:
    action: receive
    summary: Ask where a job could start, or why a submitted one waits.
    channel:
      $ref: '#/channels/request.explain'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/explanation'
      - $ref: '#/channels/replies/messages/error'
  request.count:
    action: receive
    summary: Ask how many jobs pass a filter, or how many a `bulk` request would act on.
    channel:
      $ref: '#/channels/request.count'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/count'
      - $ref: '#/channels/replies/messages/error'
  request.tenants:
    action: receive
    summary: Ask for the tenant's budget, whether it is paused, and how many jobs it has. Or for every tenant's.
    channel:
      $ref: '#/channels/request.tenants'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/tenants'
      - $ref: '#/channels/replies/messages/error'
  request.audit:
    action: receive
    summary: 'For operators: ask who has sent which control requests, newest first.'
    channel:
      $ref: '#/channels/request.audit'
    bindings:
      amqp:
        deliveryMode: 2
    reply:
      address:
        location: $message.header#/reply_to
      channel:
        $ref: '#/channels/replies'
      messages:
      - $ref: '#/channels/replies/messages/audit'
      - $ref: '#/channels/replies/messages/error'
  event.job.state:
    action: send
    summary: A job changed state.
    channel:
      $ref: '#/channels/event.job.state'
    bindings:
      amqp:
        deliveryMode: 2
  event.task.state:
    action: send
    summary: A task of an array changed state. Each task has its own `seq`.
    channel:
      $ref: '#/channels/event.task.state'
    bindings:
      amqp:
        deliveryMode: 2
  event.job.usage:
    action: send
    summary: Accounting has reported what a finished job consumed.
    channel:
      $ref: '#/channels/event.job.usage'
    bindings:
      amqp:
        deliveryMode: 2
  event.job.updated:
    action: send
    summary: An `update` took effect.
    channel:
      $ref: '#/channels/event.job.updated'
    bindings:
      amqp:
        deliveryMode: 2
  event.job.stuck:
    action: send
    summary: 'A queued job cannot start as its cluster is set up. It stays queued: update or cancel it.'
    channel:
      $ref: '#/channels/event.job.stuck'
    bindings:
      amqp:
        deliveryMode: 2
  event.refused:
    action: send
    summary: A submit or control request was not carried out, or with the code `uncertain`, may not have been.
    channel:
      $ref: '#/channels/event.refused'
    bindings:
      amqp:
        deliveryMode: 2
  event.tenant.pause:
    action: send
    summary: An operator has paused the tenant, changed the reason, or resumed it.
    channel:
      $ref: '#/channels/event.tenant.pause'
    bindings:
      amqp:
        deliveryMode: 2
  event.tenant.budget:
    action: send
    summary: The tenant has reached 80% or 100% of a budget. Each is announced once in a period.
    channel:
      $ref: '#/channels/event.tenant.budget'
    bindings:
      amqp:
        deliveryMode: 2
  event.cluster.health:
    action: send
    summary: 'For operators: a site went down, needs a login or came back, or a warning began or ended.'
    channel:
      $ref: '#/channels/event.cluster.health'
    bindings:
      amqp:
        deliveryMode: 2
  event.node.state:
    action: send
    summary: 'For operators: a node went down or offline, or came back.'
    channel:
      $ref: '#/channels/event.node.state'
    bindings:
      amqp:
        deliveryMode: 2
  event.cluster.drain:
    action: send
    summary: 'For operators: a cluster was drained or resumed, or its drain was changed.'
    channel:
      $ref: '#/channels/event.cluster.drain'
    bindings:
      amqp:
        deliveryMode: 2
components:
  parameters:
    tenant:
      description: The tenant; `default` unless the operator has configured others.
    state:
      description: The state entered.
      enum:
      - accepted
      - waiting
      - staging
      - queued
      - held
      - running
      - suspended
      - collecting
      - completed
      - failed
      - cancelled
      - rejected
      - lost
    cluster:
      description: The cluster, or `_` for a job that has none yet.
    job_id:
      description: The producer's id for the job.
  messageTraits:
    request:
      headers:
        type: object
        properties:
          reply_to:
            type: string
            description: 'The AMQP property, not a header: the queue that takes the reply. Without it there is none.'
          correlation_id:
            type: string
            description: 'The AMQP property, not a header: repeated from a request onto its reply.'
          user_id:
            type: string
            description: 'The AMQP property, not a header: the RabbitMQ login. Required where tenants are configured.'
          traceparent:
            type: string
            description: A W3C trace context, carried onto the events that the request causes.
          tracestate:
            type: string
            description: Goes with `traceparent`. Entries beyond 512 characters are dropped.
      correlationId:
        location: $message.header#/correlation_id
    reply:
      headers:
        type: object
        properties:
          correlation_id:
            type: string
            description: 'The AMQP property, not a header: repeated from a request onto its reply.'
      correlationId:
        location: $message.header#/correlation_id
    event:
      headers:
        type: object
        properties:
          ce-specversion:
            type: string
            description: The version of CloudEvents, whose RabbitMQ binding these headers follow.
          ce-id:
            type: string
            description: Names the event, and is the same on a repeat.
          ce-source:
            type: string
            description: '`/<namespace>/<tenant>`, with `_` as the tenant of operators'' events.'
          ce-type:
            type: string
            description: The event's type.
          ce-time:
            type: string
            description: The event's `time`.
          ce-subject:
            type: string
            description: The job or cluster that the event is about.
          traceparent:
            type: string
            description: The W3C trace context of the control that caused it, or else of the job's submit.
          ce-traceparent:
            type: string
            description: The same, as the CloudEvents extension for tracing.
          tracestate:
            type: string
            description: The `tracestate` that came with that `traceparent`.
          ce-tracestate:
            type: string
            description: The same, as the CloudEvents extension for tracing.
          hpc-request:
            type: string
            description: On a job's first event, for the broker's own use after a restore. Ignore it.
        required:
        - ce-specversion
        - ce-id
        - ce-source
        - ce-type
        - ce-time
  messages:
    request.submit:
      name: submit
      summary: Run a job. Sending it again returns the same job; another job under the same id is a `conflict`.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Submit
      examples:
      - name: submit
        payload:
          type: submit
          job_id: run-42
          job:
            script: '#!/bin/bash

              srun ./solve

              '
            cluster: alpha
            queue: batch
            account: physics
            resources:
              nodes: 2
              tasks_per_node: 4
              memory: 8G
              walltime: 01:00:00
            env:
              MESH: fine
            labels:
              study: x
      - name: submit-minimal
        payload:
          type: submit
          job_id: hello
          job:
            script: 'echo hello

              '
            resources: {}
      - name: submit-array
        payload:
          type: submit
          job_id: sweep
          job:
            script: './point "$HPC_ARRAY_INDEX"

              '
            resources: {}
            array:
              end: 99
              max_running: 10
      - name: submit-sweep
        payload:
          type: submit
          job_id: rates
          job:
            script: 'train "$@" >"$HPC_RESULT"

              '
            resources: {}
            container:
              image: docker://python:3.12
              mounts:
              - /data:/data:ro
            array:
              items:
              - args:
                - --rate
                - '0.1'
              - args:
                - --rate
                - '0.01'
                env:
                  SEED: '7'
      - name: submit-after
        payload:
          type: submit
          job_id: plot-42
          job:
            script: './plot data/*.nc

              '
            selector:
              region: eu
            resources: {}
            after:
            - job_id: run-42
            inputs:
            - path: data/
              from_job: run-42
              output: out/
            outputs:
            - glob: '*.png'
              store: results
    request.rerun:
      name: rerun
      summary: Make new jobs from finished ones that did not complete, and from those cancelled because of them.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Rerun
      examples:
      - name: rerun
        payload:
          type: rerun
          labels:
            study: x
          changes:
            resources:
              walltime: 00:30:00
          request_id: mend-1
    request.cancel:
      name: cancel
      summary: End a job, some tasks of an array, or every unfinished job with some labels.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Cancel
      examples:
      - name: cancel
        payload:
          type: cancel
          job_id: run-42
      - name: cancel-by-label
        payload:
          type: cancel
          request_id: stop-study-x
          labels:
            study: x
    request.hold:
      name: hold
      summary: Keep a job from starting.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Hold
      examples:
      - name: hold
        payload:
          type: hold
          request_id: hold-1
          if_seq: 2
          job_id: run-42
    request.release:
      name: release
      summary: Let a held job start.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Release
      examples:
      - name: release
        payload:
          type: release
          request_id: release-1
          job_id: run-42
    request.signal:
      name: signal
      summary: Send a signal to a running script, at most once.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Signal
      examples:
      - name: signal
        payload:
          type: signal
          request_id: checkpoint-1
          job_id: run-42
          signal: USR1
    request.update:
      name: update
      summary: Change a job's cluster, queue, QOS or resources. Once it is submitted, the scheduler decides.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Update
      examples:
      - name: update
        payload:
          type: update
          request_id: shorten-1
          job_id: run-42
          changes:
            resources:
              walltime: 00:30:00
    request.bulk:
      name: bulk
      summary: Cancel, hold, release or rerun the jobs that pass a filter, up to 1,000 with each request.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Bulk
      examples:
      - name: bulk
        payload:
          type: bulk
          action: rerun
          filter:
            states:
            - failed
            cluster: alpha
            ended_since: '2027-01-05T09:00:00Z'
          request_id: mend-all-1
    request.drain:
      name: drain
      summary: 'For operators: stop submitting to a cluster, and go on following the jobs that it has.'
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Drain
      examples:
      - name: drain
        payload:
          type: drain
          cluster: alpha
          reason: new file system, back on Friday
          move: true
    request.pause:
      name: pause
      summary: 'For operators: stop submitting a tenant''s jobs, and go on following those that were submitted.'
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Pause
      examples:
      - name: pause
        payload:
          type: pause
          tenant: physics
          reason: a runaway pipeline
    request.resume:
      name: resume
      summary: 'For operators: undo a `drain` or a `pause`.'
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Resume
      examples:
      - name: resume
        payload:
          type: resume
          cluster: alpha
    request.get:
      name: get
      summary: Ask for a job, or for one task of an array.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Get
      examples:
      - name: get
        payload:
          type: get
          job_id: run-42
    request.list:
      name: list
      summary: 'Ask for the tenant''s jobs, newest first: by their end if that is filtered on, or else by acceptance.'
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/List
      examples:
      - name: list
        payload:
          type: list
          states:
          - queued
          - running
          labels:
            study: x
          limit: 50
    request.history:
      name: history
      summary: 'Ask for past events, oldest first: one job''s, or all the tenant''s.'
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/History
      examples:
      - name: history
        payload:
          type: history
          since: '2027-01-05T09:00:00Z'
    request.usage:
      name: usage
      summary: Ask what the tenant's finished jobs consumed.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/SumUsage
      examples:
      - name: usage
        payload:
          type: usage
          group_by:
          - cluster
          - label:study
          since: '2027-01-05T09:00:00Z'
    request.logs:
      name: logs
      summary: Ask for a piece of a job's output, while it runs or after.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Logs
      examples:
      - name: logs
        payload:
          type: logs
          job_id: run-42
          stream: stderr
          offset: 1024
    request.fetch:
      name: fetch
      summary: Ask for the content of a finished job's stored outputs, a bounded piece at a time.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Fetch
      examples:
      - name: fetch
        payload:
          type: fetch
          job_id: run-42
          path: out/
    request.clusters:
      name: clusters
      summary: Ask for the clusters that the tenant may use, with their health, load and queues.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/ListClusters
      examples:
      - name: clusters
        payload:
          type: clusters
    request.nodes:
      name: nodes
      summary: Ask for a cluster's nodes.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/ListNodes
      examples:
      - name: nodes
        payload:
          type: nodes
          cluster: alpha
    request.explain:
      name: explain
      summary: Ask where a job could start, or why a submitted one waits.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/Explain
      examples:
      - name: explain
        payload:
          type: explain
          job_id: run-42
    request.count:
      name: count
      summary: Ask how many jobs pass a filter, or how many a `bulk` request would act on.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/CountJobs
      examples:
      - name: count
        payload:
          type: count
          filter:
            states:
            - failed
            cluster: alpha
            ended_since: '2027-01-05T09:00:00Z'
          action: rerun
    request.tenants:
      name: tenants
      summary: Ask for the tenant's budget, whether it is paused, and how many jobs it has. Or for every tenant's.
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/ListTenants
      examples:
      - name: tenants
        payload:
          type: tenants
    request.audit:
      name: audit
      summary: 'For operators: ask who has sent which control requests, newest first.'
      traits:
      - $ref: '#/components/messageTraits/request'
      payload:
        $ref: request.schema.json#/definitions/ReadAudit
      examples:
      - name: audit
        payload:
          type: audit
          job_id: run-42
    reply.job:
      name: job
      summary: A job, or one task of an array, as it stands now.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/JobStatus
      examples:
      - name: job
        payload:
          type: job
          tenant: default
          job_id: run-42
          time: '2027-01-05T10:00:00Z'
          cluster: alpha
          native_id: '4711'
          labels:
            study: x
          seq: 3
          state: running
          previous: queued
          attempt: 1
          name: run-42
          accepted_at: '2027-01-05T09:00:00Z'
          workdir: /home/svc/hpc-jobs/hpc/default/run-42
          record:
            native_state: RUNNING
            queue: batch
            started_at: '2027-01-05T10:00:00Z'
            nodes: n[1-2]
    reply.jobs:
      name: jobs
      summary: A page of jobs.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Jobs
      examples:
      - name: jobs
        payload:
          type: jobs
          jobs:
          - type: job
            tenant: default
            job_id: run-42
            time: '2027-01-05T10:00:00Z'
            cluster: alpha
            native_id: '4711'
            labels:
              study: x
            seq: 3
            state: running
            previous: queued
            attempt: 1
            name: run-42
            accepted_at: '2027-01-05T09:00:00Z'
            workdir: /home/svc/hpc-jobs/hpc/default/run-42
            record:
              native_state: RUNNING
              queue: batch
              started_at: '2027-01-05T10:00:00Z'
              nodes: n[1-2]
    reply.events:
      name: events
      summary: A page of past events.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Events
      examples:
      - name: events
        payload:
          type: events
          events:
          - type: job.state
            tenant: default
            job_id: run-42
            time: '2027-01-05T10:00:00Z'
            cluster: alpha
            native_id: '4711'
            labels:
              study: x
            seq: 3
            state: running
            previous: queued
            attempt: 1
    reply.usage:
      name: usage
      summary: What finished jobs consumed.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/UsageReport
      examples:
      - name: usage
        payload:
          type: usage
          rows:
          - group:
              cluster: alpha
              label:study: x
            jobs: 12
            core_hours: 96.0
    reply.log:
      name: log
      summary: A piece of a job's output.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Log
      examples:
      - name: log
        payload:
          type: log
          text: 'step 9

            '
          offset: 1024
          next_offset: 1031
          size: 1031
          end: false
    reply.files:
      name: files
      summary: A page of the content of a job's outputs.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Files
      examples:
      - name: files
        payload:
          type: files
          count: 1
          size: 3
          pieces:
          - path: out/energy
            size: 3
            offset: 0
            base64: NDIK
    reply.clusters:
      name: clusters
      summary: The clusters that the tenant may use.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Clusters
      examples:
      - name: clusters
        payload:
          type: clusters
          clusters:
          - cluster: alpha
            scheduler: slurm
            labels:
              region: eu
            health: up
            jobs:
              running: 1
    reply.nodes:
      name: nodes
      summary: A cluster's nodes, from its last complete listing.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Nodes
      examples:
      - name: nodes
        payload:
          type: nodes
          cluster: alpha
          nodes:
          - name: n1
            state: partly_used
            native_state: mixed
            cpus: 64
            free_cpus: 60
          age_seconds: 12.5
    reply.explanation:
      name: explanation
      summary: Where a job could start, or why it waits.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Explanation
      examples:
      - name: explanation
        payload:
          type: explanation
          clusters:
          - cluster: alpha
            verdict: later
            reasons:
            - no node has 4 free CPUs
    reply.count:
      name: count
      summary: How many jobs pass a filter.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/JobCount
      examples:
      - name: count
        payload:
          type: count
          matched: 1200
          states:
            failed: 1200
          until: '2027-01-05T10:00:00Z'
    reply.bulk:
      name: bulk
      summary: What one piece of a `bulk` request has recorded.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/BulkResult
      examples:
      - name: bulk
        payload:
          type: bulk
          done: 200
          skipped: 0
    reply.tenants:
      name: tenants
      summary: The caller's tenant, or all tenants.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Tenants
      examples:
      - name: tenants
        payload:
          type: tenants
          tenants:
          - tenant: physics
            jobs:
              running: 1
            budget:
              per: month
              since: '2027-01-01T00:00:00Z'
              until: '2027-02-01T00:00:00Z'
              core_hours:
                limit: 1000.0
                used: 96.0
                reserved: 8.0
    reply.audit:
      name: audit
      summary: A page of the audit trail.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Audit
      examples:
      - name: audit
        payload:
          type: audit
          entries:
          - time: '2027-01-05T10:00:00Z'
            tenant: _
            user: ops
            via: amqp
            operator: true
            request:
              type: drain
              cluster: alpha
              reason: new file system, back on Friday
              move: true
    reply.error:
      name: error
      summary: The request was not carried out.
      traits:
      - $ref: '#/components/messageTraits/reply'
      payload:
        $ref: reply.schema.json#/definitions/Error
      examples:
      - name: error
        payload:
          type: error
          code: conflict
          message: '`job_id` run-42 is taken by a different job'
    event.job.state:
      name: job.state
      summary: A job changed state.
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/JobState
      examples:
      - name: job.state
        payload:
          type: job.state
          tenant: default
          job_id: run-42
          time: '2027-01-05T10:00:00Z'
          cluster: alpha
          native_id: '4711'
          labels:
            study: x
          seq: 3
          state: running
          previous: queued
          attempt: 1
      - name: job.state-failed
        payload:
          type: job.state
          tenant: default
          job_id: run-42
          time: '2027-01-05T10:00:00Z'
          cluster: alpha
          native_id: '4711'
          labels:
            study: x
          seq: 4
          state: failed
          previous: running
          attempt: 1
          exit_code: 3
          reason: exit_code
    event.task.state:
      name: task.state
      summary: A task of an array changed state. Each task has its own `seq`.
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/TaskState
      examples:
      - name: task.state
        payload:
          type: task.state
          tenant: default
          job_id: run-42
          time: '2027-01-05T10:00:00Z'
          cluster: alpha
          native_id: '4711'
          labels:
            study: x
          seq: 4
          state: completed
          previous: running
          attempt: 1
          exit_code: 0
          result:
            loss: 0.25
          index: 7
    event.job.usage:
      name: job.usage
      summary: Accounting has reported what a finished job consumed.
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/JobUsage
      examples:
      - name: job.usage
        payload:
          type: job.usage
          tenant: default
          job_id: run-42
          time: '2027-01-05T10:00:00Z'
          cluster: alpha
          native_id: '4711'
          labels:
            study: x
          usage:
            elapsed_seconds: 1800.0
            cpu_seconds: 13900.0
            rss_bytes:
              peak: 1610612736.0
    event.job.updated:
      name: job.updated
      summary: An `update` took effect.
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/JobUpdated
      examples:
      - name: job.updated
        payload:
          type: job.updated
          tenant: default
          job_id: run-42
          time: '2027-01-05T10:00:00Z'
          cluster: alpha
          native_id: '4711'
          labels:
            study: x
          changes:
            resources:
              walltime: 00:30:00
          request_id: shorten-1
    event.job.stuck:
      name: job.stuck
      summary: 'A queued job cannot start as its cluster is set up. It stays queued: update or cancel it.'
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/JobStuck
      examples:
      - name: job.stuck
        payload:
          type: job.stuck
          tenant: default
          job_id: run-42
          time: '2027-01-05T10:00:00Z'
          cluster: alpha
          native_id: '4711'
          labels:
            study: x
          message: no node has 4 GPUs
    event.refused:
      name: refused
      summary: A submit or control request was not carried out, or with the code `uncertain`, may not have been.
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/Refused
      examples:
      - name: refused
        payload:
          type: refused
          tenant: default
          time: '2027-01-05T10:00:00Z'
          request: submit
          job_id: run-43
          code: invalid
          message: Object contains unknown field `memroy` - at `$.job.resources`
    event.tenant.pause:
      name: tenant.pause
      summary: An operator has paused the tenant, changed the reason, or resumed it.
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/TenantPaused
      examples:
      - name: tenant.pause
        payload:
          type: tenant.pause
          tenant: physics
          time: '2027-01-05T10:00:00Z'
          paused: true
          reason: a runaway pipeline
    event.tenant.budget:
      name: tenant.budget
      summary: The tenant has reached 80% or 100% of a budget. Each is announced once in a period.
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/BudgetAlert
      examples:
      - name: tenant.budget
        payload:
          type: tenant.budget
          tenant: physics
          time: '2027-01-05T10:00:00Z'
          resource: core_hours
          percent: 80
          limit: 1000.0
          used: 700.0
          reserved: 120.0
          until: '2027-02-01T00:00:00Z'
    event.cluster.health:
      name: cluster.health
      summary: 'For operators: a site went down, needs a login or came back, or a warning began or ended.'
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/ClusterHealth
      examples:
      - name: cluster.health
        payload:
          type: cluster.health
          cluster: alpha
          site: alpha
          time: '2027-01-05T10:00:00Z'
          health: down
          cause: Connection refused
    event.node.state:
      name: node.state
      summary: 'For operators: a node went down or offline, or came back.'
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/NodeChanged
      examples:
      - name: node.state
        payload:
          type: node.state
          cluster: alpha
          node: n3
          time: '2027-01-05T10:00:00Z'
          state: offline
          previous: free
          note: fan
    event.cluster.drain:
      name: cluster.drain
      summary: 'For operators: a cluster was drained or resumed, or its drain was changed.'
      traits:
      - $ref: '#/components/messageTraits/event'
      payload:
        $ref: event.schema.json#/definitions/ClusterDrained
      examples:
      - name: cluster.drain
        payload:
          type: cluster.drain
          cluster: alpha
          time: '2027-01-05T10:00:00Z'
          drained: true
          reason: new file system, back on Friday
