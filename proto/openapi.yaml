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
security: [{key: []}, {}]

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
      summary: Tell whether the ranks are loaded and making progress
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
    adminKey:
      type: http
      scheme: bearer
      description: A line of server.admin_key_file. Where that is set, no other key loads or unloads an adapter.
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
    Success:
      description: A sentence, as vLLM gives.
      content: {text/plain: {schema: {type: string, pattern: "^Success: "}}}
    Error:
      description: A 400, 401, 403, 404, 405, 413, 429, 500 or 503.
      headers:
        WWW-Authenticate: {description: On a 401., schema: {const: Bearer}}
        Retry-After: {description: "Seconds, on a 429 or a 503.", schema: {type: integer}}
      content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}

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
      required: [id, object, created, model, choices]
      properties:
        id: {type: string}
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
        state: {enum: [starting, ready, recovering, draining, stopping, failed]}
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
        ranks:
          type: array
          items:
            type: object
            required: [rank, pid, device]
            additionalProperties: false
            properties:
              rank: {type: integer}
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
