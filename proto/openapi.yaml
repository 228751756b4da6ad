openapi: 3.1.0
info:
  title: Lockstep
  version: 0.1.0
  description: >
    The HTTP API of lockstepd. In a request, null means absent and unknown fields are ignored. A field that would change
    the result and is not implemented is refused by name. docs/api.md lists those, and the limits. Every response
    has an X-Request-Id header: the request's own if that is 1 to 128 characters of printable ASCII, else a random one.
servers:
  - url: http://127.0.0.1:8000

# Without server.api_key_file no key is needed.
security: [{key: []}, {keyHeader: []}, {}]

paths:
  /v1/chat/completions:
    post:
      operationId: createChatCompletion
      summary: Continue a conversation
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ChatRequest"}}}
      responses:
        "200":
          description: >
            With `stream`, server-sent events: the schema is that of each event's data, and `[DONE]` follows the last
            unless it is an error.
          content:
            application/json: {schema: {$ref: "#/components/schemas/ChatCompletion"}}
            text/event-stream:
              schema: {oneOf: [{$ref: "#/components/schemas/ChatChunk"}, {$ref: "#/components/schemas/Error"}]}
        default: {$ref: "#/components/responses/Error"}
  /v1/completions:
    post:
      operationId: createCompletion
      summary: Continue or score one or more prompts
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/CompletionRequest"}}}
      responses:
        "200":
          description: With `stream`, server-sent events, as for a chat.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Completion", required: [usage]}
            text/event-stream:
              schema: {oneOf: [{$ref: "#/components/schemas/Completion"}, {$ref: "#/components/schemas/Error"}]}
        default: {$ref: "#/components/responses/Error"}
  /v1/responses:
    post:
      operationId: createResponse
      summary: Continue a conversation in the form of OpenAI's Responses API
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ResponseRequest"}}}
      responses:
        "200":
          description: With `stream`, server-sent events. The schema is that of each event's data, whose `type` is its name.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Response"}}
            text/event-stream: {schema: {$ref: "#/components/schemas/ResponseEvent"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/responses/input_tokens:
    post:
      operationId: countResponseTokens
      summary: Give the length of the prompt that /v1/responses would make
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ResponseRequest"}}}
      responses:
        "200":
          description: The exact count, also past the context.
          content:
            application/json:
              schema:
                type: object
                required: [object, input_tokens]
                additionalProperties: false
                properties: {object: {const: response.input_tokens}, input_tokens: {type: integer}}
        default: {$ref: "#/components/responses/Error"}
  /v1/responses/{id}:
    get:
      operationId: retrieveResponse
      summary: Fetch a stored response of the same key
      parameters:
        - {name: id, in: path, required: true, schema: {type: string}}
      responses:
        "200":
          description: The response, without logprobs.
          content: {application/json: {schema: {$ref: "#/components/schemas/Response"}}}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: deleteResponse
      summary: Forget a stored response of the same key
      parameters:
        - {name: id, in: path, required: true, schema: {type: string}}
      responses:
        "200":
          description: Its items stay in the history of the stored responses that continue it.
          content:
            application/json:
              schema:
                type: object
                required: [id, object, deleted]
                additionalProperties: false
                properties: {id: {type: string}, object: {const: response.deleted}, deleted: {const: true}}
        default: {$ref: "#/components/responses/Error"}
  /v1/messages:
    post:
      operationId: createMessage
      summary: Continue a conversation in Anthropic's form
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/MessagesRequest"}}}
      responses:
        "200":
          description: With `stream`, server-sent events. The schema is that of each event's data, whose `type` is its name.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Message"}}
            text/event-stream:
              schema: {oneOf: [{$ref: "#/components/schemas/MessageEvent"}, {$ref: "#/components/schemas/MessagesError"}]}
        default: {$ref: "#/components/responses/MessagesError"}
  /v1/messages/count_tokens:
    post:
      operationId: countMessageTokens
      summary: Give the length of the prompt that /v1/messages would make
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/MessagesPrompt"}}}
      responses:
        "200":
          description: The exact count, also past the context.
          content:
            application/json:
              schema:
                type: object
                required: [input_tokens]
                additionalProperties: false
                properties: {input_tokens: {type: integer}}
        default: {$ref: "#/components/responses/MessagesError"}
  /v1/embeddings:
    post:
      operationId: createEmbedding
      summary: Give a vector for each input
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/EmbeddingRequest"}}}
      responses:
        "200":
          description: The vectors, in the order of the inputs.
          content: {application/json: {schema: {$ref: "#/components/schemas/Embeddings"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/models:
    get:
      operationId: listModels
      summary: List the model under each of its names, and the loaded adapters
      responses:
        "200":
          description: The first entry is the model's own name. Its aliases follow, and then the adapters.
          content:
            application/json:
              schema:
                type: object
                required: [object, data]
                additionalProperties: false
                properties:
                  object: {const: list}
                  data: {type: array, items: {$ref: "#/components/schemas/Model"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/models/{model}:
    get:
      operationId: retrieveModel
      summary: Describe one model
      parameters:
        - {name: model, in: path, required: true, schema: {type: string}}
      responses:
        "200":
          description: The model.
          content: {application/json: {schema: {$ref: "#/components/schemas/Model"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/load_lora_adapter:
    post:
      operationId: loadAdapter
      security: [{adminKey: []}, {key: []}, {}]
      summary: Load a LoRA adapter from a folder in lora.directory
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [lora_name, lora_path]
              properties:
                lora_name: {$ref: "#/components/schemas/AdapterName"}
                lora_path: {type: string, minLength: 1, description: "Absolute, or relative to lora.directory."}
                load_inplace: {type: boolean, default: false, description: Replaces an adapter of that name.}
      responses:
        "200": {$ref: "#/components/responses/Success"}
        default: {$ref: "#/components/responses/Error"}
  /v1/unload_lora_adapter:
    post:
      operationId: unloadAdapter
      security: [{adminKey: []}, {key: []}, {}]
      summary: Remove an adapter's name; its open requests go on
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [lora_name]
              properties:
                lora_name: {$ref: "#/components/schemas/AdapterName"}
      responses:
        "200": {$ref: "#/components/responses/Success"}
        default: {$ref: "#/components/responses/Error"}
  /update_weights_from_disk:
    post:
      operationId: updateWeights
      security: [{adminKey: []}, {}]
      summary: Serve new weights of the model from a folder in model.update_directory
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [model_path]
              properties:
                model_path: {type: string, minLength: 1, description: "Absolute, or relative to model.update_directory."}
                abort_all_requests: {type: boolean, default: false, description: Ends open requests with a 503.}
                load_format: {enum: [auto, safetensors, null]}
                keep_pause: {const: false}
      responses:
        "200":
          description: Every replica serves them, or will when it wakes up.
          content:
            application/json:
              schema:
                $ref: "#/components/schemas/UpdateOutcome"
                required: [system_fingerprint, commit, content_hash]
                unevaluatedProperties: false
                properties:
                  success: {const: true}
                  system_fingerprint: {$ref: "#/components/schemas/Fingerprint"}
                  commit: {$ref: "#/components/schemas/Commit"}
                  content_hash: {$ref: "#/components/schemas/ContentHash"}
        default:
          description: As Error, with SGLang's members too. The old weights go on serving.
          content:
            application/json:
              schema:
                $ref: "#/components/schemas/UpdateOutcome"
                required: [error]
                unevaluatedProperties: false
                properties:
                  success: {const: false}
                  error: {$ref: "#/components/schemas/Error/properties/error"}
  /sleep:
    post:
      operationId: sleep
      security: [{adminKey: []}, {}]
      summary: End the ranks, to free their memory
      parameters:
        - {name: level, in: query, schema: {enum: [0, 1, 2]}, description: All do the same.}
        - {name: mode, in: query, schema: {enum: [wait, abort], default: wait}, description: For open requests.}
      responses:
        "200": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /wake_up:
    post:
      operationId: wakeUp
      security: [{adminKey: []}, {}]
      summary: Start every replica that has no ranks
      parameters:
        - name: tags
          in: query
          description: With any, the ranks start once both weights and kv_cache have been given, in one call or two.
          schema: {type: array, items: {enum: [weights, kv_cache, scheduling]}}
      responses:
        "200": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /is_sleeping:
    get:
      operationId: isSleeping
      summary: Tell whether the ranks have been ended by /sleep
      responses:
        "200":
          description: True from the end of a sleep until the end of a wake-up.
          content:
            application/json:
              schema:
                type: object
                required: [is_sleeping]
                additionalProperties: false
                properties: {is_sleeping: {type: boolean}}
        default: {$ref: "#/components/responses/Error"}
  /reset_prefix_cache:
    post:
      operationId: resetPrefixCache
      security: [{adminKey: []}, {}]
      summary: Keep later requests from what earlier ones have cached
      responses:
        "200": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /version:
    get:
      operationId: getVersion
      summary: Tell the daemon's release
      responses:
        "200":
          description: As `lockstepd --version` prints it.
          content:
            application/json:
              schema:
                type: object
                required: [version]
                additionalProperties: false
                properties: {version: {type: string}}
        default: {$ref: "#/components/responses/Error"}
  /tokenize:
    post:
      operationId: tokenize
      summary: Give the token ids of a text or a conversation
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/TokenizeRequest"}}}
      responses:
        "200":
          description: The ids, which may be more than the context holds.
          content:
            application/json:
              schema:
                type: object
                required: [count, max_model_len, tokens, token_strs]
                additionalProperties: false
                properties:
                  count: {type: integer}
                  max_model_len: {type: integer}
                  tokens: {$ref: "#/components/schemas/TokenIds"}
                  token_strs: {type: [array, "null"], items: {type: string}}
        default: {$ref: "#/components/responses/Error"}
  /detokenize:
    post:
      operationId: detokenize
      summary: Give the text of token ids
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [tokens]
              properties:
                model: {type: string}
                tokens: {$ref: "#/components/schemas/TokenIds"}
      responses:
        "200":
          description: The text, special tokens included.
          content:
            application/json:
              schema:
                type: object
                required: [prompt]
                additionalProperties: false
                properties: {prompt: {type: string}}
        default: {$ref: "#/components/responses/Error"}
  /tokenizer_info:
    get:
      operationId: getTokenizerInfo
      summary: Give the special tokens and the chat template
      responses:
        "200":
          description: Each special token that the model names, such as `eos_token`, is a further member.
          content:
            application/json:
              schema:
                type: object
                required: [tokenizer_class, model_max_length]
                additionalProperties: {type: string}
                properties:
                  tokenizer_class: {type: string}
                  model_max_length: {type: integer}
                  chat_template: {type: string}
        default: {$ref: "#/components/responses/Error"}
  /health:
    get:
      operationId: getHealth
      security: []
      summary: Tell whether some replica can serve
      responses:
        "200": {$ref: "#/components/responses/Ok"}
        default: {$ref: "#/components/responses/Error"}
  /live:
    get:
      operationId: getLive
      security: []
      summary: Tell that the front runs
      responses:
        "200": {$ref: "#/components/responses/Ok"}
  /status:
    get:
      operationId: getStatus
      summary: Report on the scheduler, the adapters and the ranks
      responses:
        "200":
          description: Answered in any state.
          content: {application/json: {schema: {$ref: "#/components/schemas/Status"}}}
        default: {$ref: "#/components/responses/Error"}
  /metrics:
    get:
      operationId: getMetrics
      security: [{metricsKey: []}, {adminKey: []}, {key: []}, {}]
      summary: Metrics for Prometheus, as docs/monitoring.md lists them
      responses:
        "200":
          description: Answered in any state.
          content: {text/plain: {schema: {type: string}}}
        default: {$ref: "#/components/responses/Error"}
  /:
    get:
      operationId: getPage
      security: []
      summary: A page with live status and a chat box
      responses:
        "200":
          description: Answered in any state. Its scripts and styles are below /page/.
          content: {text/html: {schema: {type: string}}}

components:
  securitySchemes:
    key: {type: http, scheme: bearer, description: A line of server.api_key_file or of server.admin_key_file.}
    keyHeader: {type: apiKey, in: header, name: x-api-key, description: "Any key, as Anthropic's clients send it."}
    adminKey:
      type: http
      scheme: bearer
      description: >
        A line of server.admin_key_file. Where that is set, no other key loads or unloads an adapter. No other key ever
        updates the weights, sleeps, wakes up or resets the prefix cache.
    metricsKey:
      type: http
      scheme: bearer
      description: A line of server.metrics_key_file. Where that is set, /metrics takes only these and admin keys.
  responses:
    Ok:
      description: All is well.
      content:
        application/json:
          schema: {type: object, required: [status], additionalProperties: false, properties: {status: {const: ok}}}
    Done:
      description: The body is empty.
    Success:
      description: A sentence, as vLLM gives.
      content: {text/plain: {schema: {type: string, pattern: "^Success: "}}}
    Error:
      description: A 400, 401, 403, 404, 405, 413, 429, 500 or 503.
      headers:
        WWW-Authenticate: {description: On a 401., schema: {const: Bearer}}
        Retry-After: {description: "Seconds, on a 429 or a 503.", schema: {type: integer}}
      content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
    MessagesError:
      description: As Error, in Anthropic's form.
      content: {application/json: {schema: {$ref: "#/components/schemas/MessagesError"}}}

  schemas:
    Error:
      type: object
      required: [error]
      additionalProperties: false
      properties:
        error:
          type: object
          required: [message, type, param, code]
          additionalProperties: false
          properties:
            message: {type: string}
            type: {enum: [invalid_request_error, rate_limit_error, server_error]}
            param: {type: [string, "null"]}
            code: {type: [string, "null"]}

    AdapterName: {type: string, minLength: 1, description: "At most 255 bytes of UTF-8, without NUL."}
    TokenIds: {type: array, items: {type: integer, minimum: 0}}
    Messages:
      type: array
      minItems: 1
      items:
        type: object
        required: [role]
        properties:
          role: {enum: [system, developer, user, assistant, tool]}
          content:
            description: Parts are joined by newlines. Only an assistant's may be null or absent.
            type: [string, array, "null"]
            items: {type: object, required: [type, text], properties: {type: {const: text}, text: {type: string}}}
          reasoning_content: {type: [string, "null"], description: An assistant's. The template decides what is shown.}
          reasoning: {description: The same under its other name.}
          tool_calls: {type: [array, "null"], description: An assistant's., items: {$ref: "#/components/schemas/ToolCall"}}
          tool_call_id: {type: string, description: The call that a tool's message answers.}
    Tools:
      type: array
      maxItems: 1024
      items:
        type: object
        required: [function]
        properties:
          type: {const: function}
          function:
            type: object
            required: [name]
            properties:
              name: {type: string, minLength: 1, description: At most 256 bytes.}
              description: {type: string}
              parameters: {type: object, description: A JSON schema. It holds a required or named call.}
              strict: {type: boolean, default: false, description: The schema holds every call.}
    ToolCall:
      type: object
      required: [id, type, function]
      properties:
        id: {type: string}
        type: {const: function}
        function:
          type: object
          required: [name, arguments]
          properties: {name: {type: string}, arguments: {type: string, description: The text of a JSON object.}}
    ToolCallDelta:
      type: object
      description: A call's first delta also has its id, type and name.
      required: [index, function]
      additionalProperties: false
      properties:
        index: {type: integer}
        id: {type: string}
        type: {const: function}
        function:
          type: object
          required: [arguments]
          additionalProperties: false
          properties: {name: {type: string}, arguments: {type: string}}

    AnswerSchema: {type: [object, boolean, string], description: "A JSON schema, or its text."}
    ReasoningEffort: {enum: [none, minimal, low, medium, high, xhigh, max]}
    Reasoning:
      type: [object, boolean]
      properties:
        effort: {$ref: "#/components/schemas/ReasoningEffort"}
        enabled: {type: boolean}
        type: {enum: [enabled, adaptive, disabled]}
        exclude: {type: boolean, description: "As include_reasoning: false."}
        max_tokens: {type: integer, minimum: -1, description: "Turns thinking on, or off if 0. It does not limit it."}
    GenerationFields:
      type: object
      properties:
        model: {type: string, description: The model or an adapter. By default the model's own name.}
        max_completion_tokens: {type: integer, minimum: 1, description: Wins over max_tokens.}
        min_tokens: {type: integer, minimum: 0, default: 0}
        n: {type: integer, minimum: 1, maximum: 128, default: 1}
        stop: {type: [string, array], maxItems: 128, items: {type: string}}
        stop_token_ids: {$ref: "#/components/schemas/TokenIds", maxItems: 512}
        ignore_eos: {type: boolean, default: false}
        # The model's generation config may replace the defaults of temperature, top_p, top_k, min_p and repetition_penalty.
        temperature: {type: number, minimum: 0, maximum: 100, default: 1}
        top_p: {type: number, minimum: 0, maximum: 1, default: 1}
        top_k: {type: integer, minimum: -1, default: 0, description: 0 and -1 keep every token.}
        min_p: {type: number, minimum: 0, maximum: 1, default: 0}
        presence_penalty: {type: number, minimum: -2, maximum: 2, default: 0}
        frequency_penalty: {type: number, minimum: -2, maximum: 2, default: 0}
        repetition_penalty: {type: number, minimum: 0.01, maximum: 100, default: 1}
        logit_bias:
          type: object
          description: From token ids to biases, which are clamped to between -100 and 100.
          maxProperties: 1024
          additionalProperties: {type: number}
        allowed_token_ids: {$ref: "#/components/schemas/TokenIds", description: An empty array allows every token.}
        bad_words: {type: array, maxItems: 2048, items: {type: string, minLength: 1, description: At most 1024 bytes.}}
        structured_outputs:
          type: object
          description: One of its members. A request has one constraint on its answer at most.
          properties:
            json: {$ref: "#/components/schemas/AnswerSchema"}
            json_object: {type: boolean}
            regex: {type: string}
            choice: {type: array, minItems: 1, items: {type: string}}
        guided_json: {$ref: "#/components/schemas/AnswerSchema"}
        guided_regex: {type: string}
        guided_choice: {type: array, items: {type: string}}
        response_format:
          type: object
          properties:
            type: {enum: [text, json_object, json_schema]}
            schema: {type: object, description: In place of json_schema.schema.}
            json_schema:
              type: object
              required: [schema]
              properties:
                schema: {type: [object, boolean], description: "Enforced, whatever `strict` says."}
        seed: {type: integer, format: int64}
        priority: {type: integer, format: int64, default: 0, description: Lower goes first among one key's requests.}
        cache_salt: {type: string, minLength: 1, description: Only requests with the same salt share cached prompts.}
        stream: {type: boolean, default: false}
        stream_options:
          type: object
          properties:
            include_usage: {type: boolean, default: false}
            continuous_usage_stats: {type: boolean, default: false}
        add_special_tokens: {type: boolean, description: "By default true for a prompt, and false for messages."}
        skip_special_tokens: {type: boolean, default: true}
        include_stop_str_in_output: {type: boolean, default: false}
        return_token_ids: {type: boolean, default: false}
        return_tokens_as_token_ids: {type: boolean, default: false, description: "Logprobs name a token as token_id:N."}
        prompt_logprobs: {type: integer, minimum: 0, maximum: 20, description: Not in a stream.}
        truncate_prompt_tokens: {type: integer, minimum: -1, not: {const: 0}, description: -1 keeps what fits beside max_tokens.}
        truncation_side: {enum: [left, right], default: left}
        # SGLang's and llama.cpp's names.
        lora_path: {type: string, description: An adapter's name. `model` is then the base model's.}
        json_schema: {$ref: "#/components/schemas/AnswerSchema"}
        regex: {type: string}
        n_predict: {type: integer, minimum: -1, description: As max_tokens. -1 is the rest of the context.}
        max_new_tokens: {type: integer, minimum: 1}
        min_new_tokens: {type: integer, minimum: 0}
        n_cmpl: {type: integer, minimum: 1, maximum: 128}
        repeat_penalty: {type: number, minimum: 0.01, maximum: 100}
        no_stop_trim: {type: boolean, description: As include_stop_str_in_output.}
    ChatRequest:
      $ref: "#/components/schemas/GenerationFields"
      required: [messages]
      properties:
        messages: {$ref: "#/components/schemas/Messages"}
        max_tokens: {type: integer, minimum: 1, description: By default the rest of the context.}
        logprobs: {type: boolean, default: false}
        top_logprobs: {type: integer, minimum: 0, maximum: 20}
        tools: {$ref: "#/components/schemas/Tools"}
        tool_choice:
          default: auto
          anyOf:
            - {enum: [auto, none, required]}
            - type: object
              required: [function]
              properties:
                type: {const: function}
                function: {type: object, required: [name], properties: {name: {type: string}}}
            - type: object
              required: [type, allowed_tools]
              properties:
                type: {const: allowed_tools}
                allowed_tools:
                  type: object
                  required: [mode, tools]
                  properties: {mode: {enum: [auto, required]}, tools: {$ref: "#/components/schemas/Tools"}}
        parallel_tool_calls: {type: boolean, default: true}
        continue_final_message: {type: boolean, default: false}
        reasoning_effort: {$ref: "#/components/schemas/ReasoningEffort"}
        reasoning: {$ref: "#/components/schemas/Reasoning"}
        thinking: {$ref: "#/components/schemas/Reasoning"}
        include_reasoning: {type: boolean, default: true}
        add_generation_prompt: {type: boolean, default: true}
        chat_template_kwargs: {type: object}
    CompletionRequest:
      $ref: "#/components/schemas/GenerationFields"
      required: [prompt]
      properties:
        prompt:
          anyOf:
            - {type: string}
            - {$ref: "#/components/schemas/TokenIds"}
            - {type: array, items: {anyOf: [{type: string}, {$ref: "#/components/schemas/TokenIds"}]}}
        max_tokens: {type: integer, minimum: 0, default: 16}
        logprobs: {type: integer, minimum: 0, maximum: 20}
        echo: {type: boolean, default: false}
    TokenizeRequest:
      type: object
      oneOf: [{required: [prompt]}, {required: [messages]}]
      properties:
        model: {type: string}
        prompt: {type: string}
        messages: {$ref: "#/components/schemas/Messages"}
        add_special_tokens: {type: boolean, description: "By default true for a prompt, and false for messages."}
        add_generation_prompt: {type: boolean, default: true}
        chat_template_kwargs: {type: object}
        tools: {$ref: "#/components/schemas/Tools"}
        continue_final_message: {type: boolean, default: false}
        reasoning_effort: {$ref: "#/components/schemas/ReasoningEffort"}
        reasoning: {$ref: "#/components/schemas/Reasoning"}
        thinking: {$ref: "#/components/schemas/Reasoning"}
        return_token_strs: {type: boolean, default: false}

    Usage:
      type: [object, "null"]
      required: [prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details]
      additionalProperties: false
      properties:
        prompt_tokens: {type: integer, description: "Each prompt counts once, whatever n is."}
        completion_tokens: {type: integer}
        total_tokens: {type: integer}
        prompt_tokens_details:
          type: object
          required: [cached_tokens]
          additionalProperties: false
          properties:
            cached_tokens: {type: integer, description: Prompt tokens that no choice had to compute.}
        completion_tokens_details:
          type: object
          description: Only if the model has reasoned.
          required: [reasoning_tokens]
          additionalProperties: false
          properties: {reasoning_tokens: {type: integer, minimum: 1}}
    PromptLogprobs:
      type: array
      description: An item for each token of the prompt, and null for the first.
      items:
        type: [object, "null"]
        description: By token id. The prompt's own token comes first, and then the most likely ones.
        propertyNames: {pattern: "^[0-9]+$"}
        additionalProperties:
          type: object
          required: [logprob, rank, decoded_token]
          additionalProperties: false
          properties:
            logprob: {type: number, maximum: 0}
            rank: {type: [integer, "null"], minimum: 1, description: Null for a token that is not among the most likely.}
            decoded_token: {type: string}
    Reply:
      type: object
      required: [id, object, created, model, system_fingerprint, choices]
      properties:
        id: {type: string}
        system_fingerprint: {$ref: "#/components/schemas/Fingerprint"}
        created: {type: integer}
        model: {type: string}
        usage: {$ref: "#/components/schemas/Usage"}
    Choice:
      type: object
      required: [index, logprobs, finish_reason]
      properties:
        index: {type: integer}
        finish_reason: {enum: [stop, length, tool_calls, null]}
        stop_reason: {type: [string, integer, "null"], description: The request's stop string or stop token id.}
        token_ids: {$ref: "#/components/schemas/TokenIds"}
    ChatToken:
      type: object
      required: [token, logprob, bytes]
      properties:
        token: {type: string}
        logprob: {type: number, maximum: 0}
        bytes: {type: array, items: {type: integer}}
    ChatLogprobs:
      type: [object, "null"]
      required: [content, refusal]
      additionalProperties: false
      properties:
        refusal: {type: "null"}
        content:
          type: array
          items:
            $ref: "#/components/schemas/ChatToken"
            required: [top_logprobs]
            unevaluatedProperties: false
            properties:
              top_logprobs: {type: array, items: {$ref: "#/components/schemas/ChatToken"}}
    ChatCompletion:
      $ref: "#/components/schemas/Reply"
      required: [usage]
      unevaluatedProperties: false
      properties:
        object: {const: chat.completion}
        prompt_logprobs: {$ref: "#/components/schemas/PromptLogprobs"}
        prompt_token_ids: {$ref: "#/components/schemas/TokenIds"}
        choices:
          type: array
          items:
            $ref: "#/components/schemas/Choice"
            required: [message]
            unevaluatedProperties: false
            properties:
              logprobs: {$ref: "#/components/schemas/ChatLogprobs"}
              message:
                type: object
                required: [role, content, refusal]
                additionalProperties: false
                properties:
                  role: {const: assistant}
                  content: {type: [string, "null"], description: Null if there are calls and no text.}
                  reasoning_content: {type: string}
                  reasoning: {type: string, description: Equal to reasoning_content.}
                  tool_calls: {type: array, minItems: 1, items: {$ref: "#/components/schemas/ToolCall"}}
                  refusal: {type: "null"}
    ChatChunk:
      $ref: "#/components/schemas/Reply"
      unevaluatedProperties: false
      properties:
        object: {const: chat.completion.chunk}
        prompt_token_ids: {$ref: "#/components/schemas/TokenIds"}
        choices:
          type: array
          items:
            $ref: "#/components/schemas/Choice"
            required: [delta]
            unevaluatedProperties: false
            properties:
              logprobs: {$ref: "#/components/schemas/ChatLogprobs"}
              delta:
                type: object
                additionalProperties: false
                properties:
                  role: {const: assistant}
                  content: {type: [string, "null"]}
                  reasoning_content: {type: string}
                  reasoning: {type: string, description: Equal to reasoning_content.}
                  tool_calls: {type: array, minItems: 1, items: {$ref: "#/components/schemas/ToolCallDelta"}}
    Completion:
      $ref: "#/components/schemas/Reply"
      unevaluatedProperties: false
      properties:
        object: {const: text_completion}
        choices:
          type: array
          items:
            $ref: "#/components/schemas/Choice"
            required: [text]
            unevaluatedProperties: false
            properties:
              text: {type: string}
              prompt_logprobs: {$ref: "#/components/schemas/PromptLogprobs"}
              prompt_token_ids: {$ref: "#/components/schemas/TokenIds"}
              logprobs:
                type: [object, "null"]
                description: The first token of an echoed prompt has null for its logprobs.
                required: [text_offset, token_logprobs, tokens, top_logprobs]
                additionalProperties: false
                properties:
                  text_offset: {type: array, items: {type: integer}}
                  token_logprobs: {type: array, items: {type: [number, "null"]}}
                  tokens: {type: array, items: {type: string, description: 'Part of a character is named as bytes:\xe6.'}}
                  top_logprobs: {type: array, items: {type: [object, "null"], additionalProperties: {type: number}}}

    Model:
      type: object
      required: [id, object, created, owned_by, root, parent, max_model_len]
      additionalProperties: false
      properties:
        id: {type: string}
        object: {const: model}
        created: {type: integer}
        owned_by: {type: string}
        root: {type: string, description: "The folder or hub id. A caller who may not see the server's paths gets a name in place of a folder."}
        parent: {type: [string, "null"], description: "For an adapter, the model's own name."}
        max_model_len: {type: integer}
        commit: {$ref: "#/components/schemas/Commit"}
        content_hash: {$ref: "#/components/schemas/ContentHash"}
    Fingerprint: {type: string, pattern: "^fp_[0-9a-f]{12}$", description: The start of the weights' content hash.}
    UpdateOutcome:
      type: object
      required: [success, message, num_paused_requests]
      properties:
        message: {type: string}
        num_paused_requests: {const: 0}
    Commit:
      type: [string, "null"]
      description: Of the hub's repository, and null for a folder. An adapter's entry has none.
    ContentHash:
      type: [string, "null"]
      description: Of the checkpoint's bytes, in hexadecimal. An adapter's entry has none.
    Status:
      type: object
      required: [state, generation, backend, running, waiting, kv_pages_used, kv_pages_total, preemptions, steps, ranks]
      additionalProperties: false
      properties:
        state: {enum: [starting, ready, recovering, asleep, draining, stopping, failed]}
        generation: {type: integer, description: How often the ranks have been started.}
        backend: {enum: [cpu, cuda, null]}
        model:
          type: object
          description: Which weights are served. Both members are null until the ranks are first ready.
          required: [commit, content_hash]
          additionalProperties: false
          properties:
            commit: {$ref: "#/components/schemas/Commit"}
            content_hash: {$ref: "#/components/schemas/ContentHash"}
        running: {type: integer, description: Choices that hold a place in the batch.}
        waiting: {type: integer}
        kv_pages_used: {type: integer}
        kv_pages_cached: {type: integer, description: Unused pages that the prefix cache keeps until they are needed.}
        kv_pages_total: {type: integer}
        prefix_cache_queries: {type: integer, description: Prompt tokens of the choices that have begun.}
        prefix_cache_hits: {type: integer, description: Those of them that came from the prefix cache.}
        prompt_tokens: {type: integer, description: Read since the start.}
        generated_tokens: {type: integer, description: Since the start.}
        drafted_tokens: {type: integer, description: Tokens that speculation has had verified.}
        accepted_tokens: {type: integer, description: Those of them that were right.}
        drafted_by_position:
          type: array
          items: {type: integer}
          description: The drafted tokens, by their position in a draft. The first is thus the number of drafts.
        accepted_by_position:
          type: array
          items: {type: integer}
          description: The accepted tokens, by their position. A token is accepted only if all before it were.
        preemptions: {type: integer}
        experts_touched: {type: integer, description: "Experts that had a row, over the first stage's layers and all steps."}
        experts_expected: {type: integer, description: What that would be if routing were even.}
        steps: {type: integer}
        reload:
          type: object
          required: [pending, refused, error]
          additionalProperties: false
          properties:
            pending: {type: boolean, description: A SIGHUP is still being worked on.}
            refused: {type: boolean, description: Of the last reload that has ended.}
            error: {type: [string, "null"], description: "Why, for a caller who may see the server's paths."}
        adapter_placements: {type: integer, description: How often an adapter has been put in the ranks' pools.}
        adapter_reads: {type: integer, description: Reads from lora.directory that have begun.}
        adapter_reads_pending: {type: integer, description: Those that wait or are under way.}
        adapters_lost: {type: integer, description: Names whose files could not be served again after the restart.}
        adapter_host_bytes: {type: integer, description: "What the front holds, for names and for open requests."}
        adapters:
          type: array
          items:
            type: object
            required: [name, path, source, hash, rank, pool_bytes, requests]
            additionalProperties: false
            properties:
              name: {type: string}
              path: {type: [string, "null"], description: Null for a caller who may not see the server's paths.}
              source: {enum: [config, api, first_use]}
              hash: {type: string, description: Equal for equal content.}
              rank: {type: integer, description: The highest of its matrices.}
              pool_bytes: {type: integer, description: What it takes in each rank's pool while it is there.}
              requests: {type: integer, description: Open on this version.}
        fingerprint: {type: [string, "null"], description: The system_fingerprint of the weights that serve. Null until they are hashed.}
        change: {enum: [update, rollback, sleep, wake, null], description: What the replicas are in the middle of.}
        updates: {type: integer, description: How often new weights have been taken.}
        failed_updates: {type: integer, description: "How often they were refused, or rolled back."}
        recoveries: {type: integer, description: "Restarts of ranks after a fault, over all replicas."}
        failovers: {type: integer, description: Choices that went on on another replica after a fault.}
        replicas:
          type: array
          items:
            type: object
            description: Each also has its own part of the counts above, such as running, waiting, kv_pages_used and steps.
            required: [replica, state, healthy, fingerprint, error, generation, recoveries, requests]
            additionalProperties: {type: integer}
            properties:
              replica: {type: integer}
              state: {enum: [starting, ready, recovering, draining, stopping, asleep, failed]}
              healthy: {type: boolean, description: "Its ranks are ready, and none is known to be dead or stuck."}
              fingerprint: {type: [string, "null"], description: Of the weights that its ranks have or are loading.}
              error: {type: [string, "null"], description: "Why it is left out, for a caller who may see the server's paths."}
              generation: {type: integer, description: How often its ranks have been started.}
              recoveries: {type: integer}
              requests: {type: integer, description: Choices that it has been given.}
        ranks:
          type: array
          items:
            type: object
            required: [rank, pid, device]
            additionalProperties: false
            properties:
              rank: {type: integer, description: Numbered through all replicas.}
              replica: {type: integer}
              node: {type: integer}
              pid: {type: integer, description: On its node; 0 until the rank has been started.}
              device: {type: string}
              device_name: {type: string}
              stage: {type: string, description: What the rank last said it was doing.}
              pipeline_stage: {type: integer, description: From 0. Like the layers and sizes it is 0 until the rank is ready.}
              first_layer: {type: integer}
              layer_count: {type: integer}
              first_expert: {type: integer, description: Like the next two it is 0 for a model without experts.}
              expert_count: {type: integer, description: How many experts of a layer the rank holds.}
              expert_width: {type: integer, description: How much of the width of each.}
              weight_bytes: {type: integer}
              kv_bytes: {type: integer}
              buffer_bytes: {type: integer}
              adapter_bytes: {type: integer, description: The pool; 0 if there is none.}
              device_free_bytes: {type: integer, description: As it was when the rank became ready.}
              device_total_bytes: {type: integer}
              resident_bytes: {type: integer, description: Of host memory.}

    ResponseRequest:
      type: object
      description: The sampling fields, stop, seed, priority, cache_salt and chat_template_kwargs are as in a chat.
      anyOf: [{required: [input]}, {required: [previous_response_id]}]
      properties:
        model: {type: string, description: The model or an adapter. By default the model's own name.}
        input: {type: [string, array], items: {$ref: "#/components/schemas/ResponseInputItem"}}
        instructions: {type: string, description: A system message for this response only.}
        previous_response_id: {type: string}
        store: {type: boolean, default: true}
        stream: {type: boolean, default: false}
        max_output_tokens: {type: integer, minimum: 1, description: Lowered to what fits the context.}
        truncation: {enum: [auto, disabled], default: disabled}
        tools: {type: array, items: {$ref: "#/components/schemas/ResponseTool"}}
        tool_choice:
          default: auto
          anyOf:
            - {enum: [auto, none, required]}
            - {$ref: "#/components/schemas/ResponseToolName", properties: {type: {enum: [function, custom]}}}
            - type: object
              required: [type, mode, tools]
              properties:
                type: {const: allowed_tools}
                mode: {enum: [auto, required]}
                tools: {type: array, maxItems: 1024, items: {$ref: "#/components/schemas/ResponseToolName"}}
        parallel_tool_calls: {type: boolean, default: true}
        reasoning:
          type: object
          properties:
            effort: {$ref: "#/components/schemas/ReasoningEffort"}
            summary:
              enum: [auto, concise, detailed, none]
              description: Any but none puts the whole reasoning in `summary` in place of `content`.
        text:
          type: object
          properties:
            format:
              type: object
              required: [type]
              properties:
                type: {enum: [text, json_object, json_schema]}
                schema: {type: [object, boolean], description: "Enforced, whatever `strict` says."}
        include: {type: array, items: {type: string}, description: Only message.output_text.logprobs has an effect.}
        top_logprobs: {type: integer, minimum: 0, maximum: 20}
        metadata: {type: object, additionalProperties: {type: string}}
    ResponseToolName:
      type: object
      required: [type, name]
      properties: {type: {enum: [function, custom, namespace]}, name: {type: string}, namespace: {type: string}}
    ResponseTool:
      type: object
      required: [type, name]
      properties:
        type: {enum: [function, custom, namespace]}
        name: {type: string, minLength: 1, description: "At most 256 bytes, with that of its namespace."}
        description: {type: string}
        parameters: {type: object}
        strict: {type: boolean, description: "If absent, calls are held to as much of the schema as can be enforced."}
        format:
          type: object
          description: Of a custom tool. A Lark grammar is shown to the model, and is not enforced.
          required: [type]
          properties: {type: {enum: [text, grammar]}, syntax: {enum: [lark, regex]}, definition: {type: string}}
        tools: {type: array, items: {type: object}, description: The function and custom tools of a namespace.}
    ResponseContent:
      type: [string, array]
      items:
        type: [string, object]
        required: [type]
        properties:
          type: {enum: [input_text, output_text, text, reasoning_text, summary_text, refusal]}
          text: {type: string}
          refusal: {type: string}
    ResponseInputItem:
      type: object
      properties:
        type:
          description: By default a message, or a reference if it has an id but no role or content.
          enum: [message, reasoning, function_call, function_call_output, custom_tool_call, custom_tool_call_output,
                 item_reference]
        id: {type: string}
        role: {enum: [system, developer, user, assistant]}
        content: {$ref: "#/components/schemas/ResponseContent"}
        summary: {$ref: "#/components/schemas/ResponseContent"}
        encrypted_content: {type: string}
        call_id: {type: string}
        name: {type: string}
        namespace: {type: string}
        arguments: {type: string}
        input: {type: string}
        output: {$ref: "#/components/schemas/ResponseContent"}
        status: {type: string, description: An incomplete call is left out unless a result answers it.}
    ResponseLogprobs:
      type: array
      items:
        type: object
        required: [token, logprob]
        additionalProperties: false
        properties:
          token: {type: string}
          logprob: {type: number}
          bytes: {type: array, items: {type: integer}}
          top_logprobs: {$ref: "#/components/schemas/ResponseLogprobs"}
    ResponsePart:
      type: object
      required: [type, text]
      additionalProperties: false
      properties:
        type: {enum: [output_text, reasoning_text, summary_text]}
        text: {type: string}
        annotations: {type: array, maxItems: 0}
        logprobs: {$ref: "#/components/schemas/ResponseLogprobs"}
    ResponseItem:
      type: object
      required: [id, type, status]
      additionalProperties: false
      oneOf:
        - {properties: {type: {const: message}}, required: [role, content]}
        - {properties: {type: {const: reasoning}}, required: [summary]}
        - {properties: {type: {const: function_call}}, required: [call_id, name, arguments]}
        - {properties: {type: {const: custom_tool_call}}, required: [call_id, name, input]}
      properties:
        id: {type: string}
        type: {type: string}
        status: {enum: [in_progress, completed, incomplete]}
        role: {const: assistant}
        content: {type: array, maxItems: 1, items: {$ref: "#/components/schemas/ResponsePart"}}
        summary: {type: array, maxItems: 1, items: {$ref: "#/components/schemas/ResponsePart"}}
        encrypted_content: {type: string, description: "The reasoning, encoded and not encrypted."}
        call_id: {type: string}
        name: {type: string}
        namespace: {type: string}
        arguments: {type: string, description: A JSON object if the status is completed.}
        input: {type: string}
    Response:
      type: object
      required: [id, object, created_at, status, incomplete_details, error, output, usage, previous_response_id, model,
                 tools, tool_choice, parallel_tool_calls]
      additionalProperties: false
      properties:
        id: {type: string}
        object: {const: response}
        created_at: {type: integer}
        status: {enum: [in_progress, completed, incomplete, failed]}
        incomplete_details: {enum: [null, {reason: max_output_tokens}]}
        error:
          type: [object, "null"]
          required: [code, message]
          additionalProperties: false
          properties: {code: {enum: [server_error, rate_limit_exceeded, invalid_prompt]}, message: {type: string}}
        output: {type: array, items: {$ref: "#/components/schemas/ResponseItem"}}
        usage:
          type: [object, "null"]
          required: [input_tokens, input_tokens_details, output_tokens, output_tokens_details, total_tokens]
          additionalProperties: false
          properties:
            input_tokens: {type: integer}
            input_tokens_details:
              {type: object, properties: {cached_tokens: {type: integer}, cache_write_tokens: {const: 0}}}
            output_tokens: {type: integer}
            output_tokens_details: {type: object, properties: {reasoning_tokens: {type: integer}}}
            total_tokens: {type: integer}
        # The rest repeats the request.
        previous_response_id: {type: [string, "null"]}
        model: {type: string}
        temperature: {type: number}
        top_p: {type: number}
        instructions: {type: [string, "null"]}
        tools: {type: array}
        tool_choice: {type: [string, object]}
        parallel_tool_calls: {type: boolean}
        max_output_tokens: {type: [integer, "null"]}
        reasoning: {type: [object, "null"]}
        text: {type: object}
        truncation: {enum: [auto, disabled]}
        top_logprobs: {type: integer}
        metadata: {type: object}
        user: {type: [string, "null"]}
        safety_identifier: {type: [string, "null"]}
        prompt_cache_key: {type: [string, "null"]}
    ResponseEvent:
      type: object
      required: [type, sequence_number]
      additionalProperties: false
      properties:
        type:
          enum: [response.created, response.in_progress, response.completed, response.incomplete, response.failed, error,
                 response.output_item.added, response.output_item.done,
                 response.content_part.added, response.content_part.done,
                 response.output_text.delta, response.output_text.done,
                 response.reasoning_text.delta, response.reasoning_text.done,
                 response.reasoning_summary_part.added, response.reasoning_summary_part.done,
                 response.reasoning_summary_text.delta, response.reasoning_summary_text.done,
                 response.function_call_arguments.delta, response.function_call_arguments.done,
                 response.custom_tool_call_input.delta, response.custom_tool_call_input.done]
        sequence_number: {type: integer}
        response: {$ref: "#/components/schemas/Response"}
        output_index: {type: integer}
        item: {$ref: "#/components/schemas/ResponseItem"}
        item_id: {type: string}
        content_index: {const: 0}
        summary_index: {const: 0}
        part: {$ref: "#/components/schemas/ResponsePart"}
        delta: {type: string}
        text: {type: string}
        arguments: {type: string}
        input: {type: string}
        logprobs: {$ref: "#/components/schemas/ResponseLogprobs"}
        # Of the event `error`.
        code: {type: string}
        message: {type: string}
        param: {type: "null"}
        error: {$ref: "#/components/schemas/Error/properties/error"}

    MessagesError:
      type: object
      required: [type, error]
      additionalProperties: false
      properties:
        type: {const: error}
        error:
          type: object
          required: [type, message]
          additionalProperties: false
          properties:
            type:
              enum: [invalid_request_error, authentication_error, permission_error, not_found_error, rate_limit_error,
                     api_error, overloaded_error]
            message: {type: string}
            details: {const: {error_code: thread_unsupported_request}}
    InputBlocks:
      description: docs/messages.md says where each type may stand, and what the model gets of it.
      type: [string, array]
      items:
        type: object
        required: [type]
        properties:
          type:
            enum: [text, document, search_result, tool_use, tool_result, thinking, redacted_thinking, tool_reference,
                   tool_addition, tool_removal]
          text: {type: string}
          source: {type: [object, string], description: "A document's text or content source, or a search result's origin."}
          title: {type: string}
          context: {type: string}
          content: {$ref: "#/components/schemas/InputBlocks"}
          id: {type: string}
          name: {type: string}
          input: {type: object}
          tool_use_id: {type: string}
          is_error: {type: boolean}
          status: {enum: [completed, failed]}
          thinking: {type: string}
          signature: {type: string}
          tool_name: {type: string}
          tool: {type: object, required: [type], properties: {type: {enum: [tool_reference, tool_definition]}}}
    MessagesFormat:
      type: object
      required: [type, schema]
      properties: {type: {const: json_schema}, schema: {type: object}}
    MessagesEffort: {enum: [low, medium, high, xhigh, max]}
    MessagesPrompt:
      type: object
      required: [messages]
      properties:
        model: {type: string, description: The model or an adapter. By default the model's own name.}
        system: {$ref: "#/components/schemas/InputBlocks", description: Only text.}
        messages:
          type: array
          minItems: 1
          description: If the last is the assistant's, the reply continues it.
          items:
            type: object
            required: [role]
            properties:
              role: {enum: [user, assistant, system]}
              content: {$ref: "#/components/schemas/InputBlocks", description: Only a system message's may be absent.}
              clear_at: {enum: [never, next_user_message]}
              output_config: {type: object, properties: {effort: {$ref: "#/components/schemas/MessagesEffort"}}}
        tools:
          type: array
          description: At most 1024, not counting those that stay deferred.
          items:
            type: object
            required: [name, input_schema]
            properties:
              type: {const: custom}
              name: {type: string, minLength: 1, description: At most 256 bytes.}
              description: {type: string}
              input_schema: {type: object}
              input_examples: {type: array}
              strict: {type: boolean, default: false}
              defer_loading: {type: boolean, default: false}
        tool_choice:
          type: object
          required: [type]
          properties:
            type: {enum: [auto, any, tool, none]}
            name: {type: string}
            disable_parallel_tool_use: {type: boolean, default: false}
        thinking:
          type: object
          description: Without it the reply has no thinking blocks.
          required: [type]
          properties:
            type: {enum: [enabled, adaptive, between_tools, disabled]}
            budget_tokens: {type: integer, minimum: 0, description: "No limit: it stands for an effort."}
            display: {type: string, description: "With `omitted`, only the signature carries the text."}
        output_config:
          type: object
          properties:
            effort: {$ref: "#/components/schemas/MessagesEffort"}
            format: {$ref: "#/components/schemas/MessagesFormat"}
        output_format: {$ref: "#/components/schemas/MessagesFormat"}
        chat_template_kwargs: {type: object}
    MessagesRequest:
      $ref: "#/components/schemas/MessagesPrompt"
      description: It also takes a chat's other sampling fields, seed, priority and cache_salt.
      required: [max_tokens]
      properties:
        max_tokens: {type: integer, minimum: 0, description: Lowered to fit the context. 0 only fills the prefix cache.}
        stop_sequences: {type: array, maxItems: 128, items: {type: string}}
        temperature: {type: number, minimum: 0, maximum: 100, default: 1}
        top_p: {type: number, minimum: 0, maximum: 1, default: 1}
        top_k: {type: integer, minimum: -1, default: 0}
        stream: {type: boolean, default: false}
    OutputBlock:
      type: object
      required: [type]
      unevaluatedProperties: false
      oneOf:
        - {required: [text], properties: {type: {const: text}, text: {type: string}}}
        - required: [thinking, signature]
          properties: {type: {const: thinking}, thinking: {type: string}, signature: {type: string}}
        - required: [id, name, input]
          properties: {type: {const: tool_use}, id: {type: string}, name: {type: string}, input: {type: object}}
    MessageUsage:
      type: object
      required: [input_tokens, cache_creation_input_tokens, cache_read_input_tokens, output_tokens]
      additionalProperties: false
      properties:
        input_tokens: {type: integer, description: Those of the prompt that the prefix cache did not have.}
        cache_creation_input_tokens: {const: 0}
        cache_read_input_tokens: {type: integer}
        output_tokens: {type: integer}
        output_tokens_details: {type: object, required: [thinking_tokens], properties: {thinking_tokens: {type: integer}}}
    MessageStop:
      type: object
      required: [stop_reason, stop_sequence]
      properties:
        stop_reason: {enum: [end_turn, tool_use, stop_sequence, max_tokens, model_context_window_exceeded, null]}
        stop_sequence: {type: [string, "null"]}
    Message:
      $ref: "#/components/schemas/MessageStop"
      required: [id, type, role, model, content, usage]
      unevaluatedProperties: false
      properties:
        id: {type: string}
        type: {const: message}
        role: {const: assistant}
        model: {type: string}
        content: {type: array, items: {$ref: "#/components/schemas/OutputBlock"}}
        usage: {$ref: "#/components/schemas/MessageUsage"}
    MessageEvent:
      type: object
      required: [type]
      unevaluatedProperties: false
      oneOf:
        - {required: [message], properties: {type: {const: message_start}, message: {$ref: "#/components/schemas/Message"}}}
        - required: [index, content_block]
          properties:
            type: {const: content_block_start}
            index: {type: integer}
            content_block: {$ref: "#/components/schemas/OutputBlock"}
        - required: [index, delta]
          properties:
            type: {const: content_block_delta}
            index: {type: integer}
            delta:
              type: object
              required: [type]
              properties: {type: {enum: [text_delta, thinking_delta, signature_delta, input_json_delta]}}
              propertyNames: {enum: [type, text, thinking, signature, partial_json]}
              additionalProperties: {type: string}
        - {required: [index], properties: {type: {const: content_block_stop}, index: {type: integer}}}
        - required: [delta, usage]
          properties:
            type: {const: message_delta}
            delta: {$ref: "#/components/schemas/MessageStop"}
            usage: {$ref: "#/components/schemas/MessageUsage"}
        - {properties: {type: {enum: [message_stop, ping]}}}

    EmbeddingRequest:
      type: object
      required: [input]
      properties:
        model: {type: string, description: The model or an adapter. By default the model's own name.}
        input:
          type: [string, array]
          description: A string or an array of token ids, or an array of up to 2,048 of either.
        encoding_format: {enum: [float, base64], default: float}
        dimensions: {type: integer, minimum: 1, description: At most the model's hidden size.}
        truncate_prompt_tokens: {type: integer, minimum: -1}
        truncation_side: {enum: [left, right]}
        add_special_tokens: {type: boolean, default: true}
        priority: {type: integer, default: 0}
        cache_salt: {type: string, minLength: 1}
    Embeddings:
      type: object
      required: [object, model, data, usage]
      additionalProperties: false
      properties:
        object: {const: list}
        model: {type: string}
        data:
          type: array
          items:
            type: object
            required: [object, index, embedding]
            additionalProperties: false
            properties:
              object: {const: embedding}
              index: {type: integer}
              embedding:
                type: [array, string]
                items: {type: number}
                description: Numbers, or with base64 their little-endian float32 bytes.
        usage:
          type: object
          required: [prompt_tokens, total_tokens]
          additionalProperties: false
          properties:
            prompt_tokens: {type: integer}
            total_tokens: {type: integer}
            prompt_tokens_details: {type: object, properties: {cached_tokens: {type: integer}}}
