asyncapi: 3.1.0
info:
  title: yoda-stream
  version: "1"
  description: >-
    The Kafka topics of one installation, as its workers see them. A shop writes clicks and the
    catalogue, and reads lists and dead letters. The other topics are the workers' own.
defaultContentType: application/json

servers:
  local:
    host: 127.0.0.1:9092
    protocol: kafka
    description: What `yoda-stream broker` starts.

channels:
  clicks:
    address: "{namespace}.clicks"
    description: Any key and any partitioner will do. Java's, keyed by session id, saves a forward.
    parameters: &namespace
      namespace: { $ref: "#/components/parameters/namespace" }
    messages:
      click: { $ref: "#/components/messages/click" }
      forget: { $ref: "#/components/messages/forget" }
      profileMessages: { $ref: "#/components/messages/profileMessages" }
  recommendations:
    address: "{namespace}.recommendations"
    description: A list for each accepted click and profile snapshot, at least once.
    parameters: *namespace
    messages:
      list: { $ref: "#/components/messages/list" }
  catalog:
    address: "{namespace}.catalog"
    description: Compacted, with one partition.
    parameters: *namespace
    messages:
      item: { $ref: "#/components/messages/item" }
  deadLetters:
    address: "{namespace}.dead-letters"
    parameters: *namespace
    messages:
      deadLetter: { $ref: "#/components/messages/deadLetter" }
  sessions:
    address: "{namespace}.sessions"
    description: Live sessions. Compacted, and written in transactions; a null value ends one.
    parameters: *namespace
    messages:
      liveSession: { $ref: "#/components/messages/liveSession" }
  history:
    address: "{namespace}.history"
    description: Ended and imported sessions. Written in transactions; a null value erases one.
    parameters: *namespace
    messages:
      endedSession: { $ref: "#/components/messages/endedSession" }
  profiles:
    address: "{namespace}.profiles"
    description: An entry for each session or login. Written in transactions; a null value erases one.
    parameters: *namespace
    messages:
      profileEntry: { $ref: "#/components/messages/profileEntry" }
  models:
    address: "{namespace}.models"
    parameters: *namespace
    messages:
      ledgerRecord: { $ref: "#/components/messages/ledgerRecord" }
  modelChunks:
    address: "{namespace}.model-chunks"
    parameters: *namespace
    messages:
      chunk: { $ref: "#/components/messages/chunk" }
  trends:
    address: "{namespace}.trends"
    parameters: *namespace
    messages:
      chunk: { $ref: "#/components/messages/chunk" }
  outcomes:
    address: "{namespace}.outcomes"
    description: What experiments count. Compacted, with one partition; a null value erases one.
    parameters: *namespace
    messages:
      outcomes: { $ref: "#/components/messages/outcomes" }

operations:
  receiveClicks: { action: receive, channel: { $ref: "#/channels/clicks" } }
  receiveCatalog: { action: receive, channel: { $ref: "#/channels/catalog" } }
  sendLists: { action: send, channel: { $ref: "#/channels/recommendations" } }
  sendDeadLetters: { action: send, channel: { $ref: "#/channels/deadLetters" } }
  saveSessions: { action: send, channel: { $ref: "#/channels/sessions" } }
  saveHistory: { action: send, channel: { $ref: "#/channels/history" } }
  saveProfiles: { action: send, channel: { $ref: "#/channels/profiles" } }
  publishModels: { action: send, channel: { $ref: "#/channels/models" } }
  uploadModels: { action: send, channel: { $ref: "#/channels/modelChunks" } }
  uploadTrends: { action: send, channel: { $ref: "#/channels/trends" } }
  saveOutcomes: { action: send, channel: { $ref: "#/channels/outcomes" } }

components:
  parameters:
    namespace:
      description: The setting `namespace`.
      default: yoda
  messages:
    click:
      payload: { $ref: schemas/click.json }
    forget:
      headers:
        type: object
        required: [yoda-forget]
        properties:
          yoda-forget: { type: string }
      payload: { $ref: schemas/forget.json }
    profileMessages:
      payload: { $ref: schemas/profile-messages.json }
    profileEntry:
      contentType: application/octet-stream
      payload: { $ref: schemas/profile-entry.json }
    list:
      payload: { $ref: schemas/list.json }
      bindings: &bySession
        kafka:
          key: { type: string, description: The session id. }
    item:
      payload: { $ref: schemas/item.json }
      bindings:
        kafka:
          key: { type: string, description: The item id. }
    deadLetter:
      payload: { $ref: schemas/dead-letter.json }
    liveSession:
      contentType: application/octet-stream
      payload: { $ref: schemas/session.json }
      bindings: *bySession
    endedSession:
      contentType: application/octet-stream
      payload: { $ref: schemas/session.json }
      bindings:
        kafka:
          key:
            type: string
            description: >-
              The session id, the times of its first and last events, and an optional number
              that tells apart records of one visit.
            pattern: '\|\d+\|\d+(@\d+)?$'
    ledgerRecord:
      payload: { $ref: schemas/ledger-record.json }
      bindings:
        kafka:
          key: { type: string, pattern: "^([0-9a-f]{32}|trends|results/.+|erasure/.+)$" }
    outcomes:
      payload: { $ref: schemas/outcomes.json }
      bindings:
        kafka:
          key: { type: string, description: "The experiment, its phase, and a digest of the value." }
    chunk:
      contentType: application/octet-stream
      payload: { $ref: schemas/chunk.json }
      bindings:
        kafka:
          key:
            type: string
            description: The upload, and the chunk's index in it.
            pattern: '^[0-9a-f]{32}/\d+$'
